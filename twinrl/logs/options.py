"""The options that say what a log cannot say for itself."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from twinrl.core.specs.options import AnyCase, OneOrMany, Options, Size
from twinrl.records.log_schema import ActionName

Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Names = Annotated[tuple[Name, ...], OneOrMany]


class Fields(Options):
    """The log's own name for each field, where it is not one of the usual ones."""

    mdp_id: Name | None = None
    sequence_number: Name | None = None
    state_features: Name | None = None
    action: Name | None = None
    reward: Name | None = None
    propensity: Name | None = None
    possible_actions: Name | None = None
    time_diff: Name | None = None
    terminal: Name | None = None
    truncated: Name | None = None
    next_state_features: Name | None = None
    next_action: Name | None = None
    possible_next_actions: Name | None = None


class LogOptions(Options):
    """How to read a log: the `log` section of a config."""

    fields: Fields = Fields()
    features: Names | None = None
    """The columns that make up the state. Default: the state field, or else every column left over."""
    ignore: Names = ()
    """The columns or features to leave out."""
    categorical: Names = ()
    """The features that are categories, though written as numbers."""
    actions: tuple[ActionName, ...] | None = None
    """Every discrete action, in the order that masks and probabilities use."""
    continuous: bool | None = None
    """Whether actions written as numbers are quantities. Default: yes, unless they are whole or one-hot."""
    time_limit: Size | None = None
    """An episode with this many decisions was cut off; it did not end."""
    last_row: Annotated[Literal["ended", "cut"], AnyCase] | None = None
    """What became of an episode whose last row does not say."""
    time_diff: Annotated[Literal["log", "sequence", "one"], AnyCase] = "log"
    """Where the time to the next state comes from: that field, the sequence numbers, or always 1."""
    decimal: Literal[".", ","] | None = None
    """A CSV's decimal mark. Default: the one that its numbers show."""
