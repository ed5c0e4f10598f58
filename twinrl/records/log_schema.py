"""What a log's columns mean. A model trained from a log carries this, so that it can take raw records."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from pydantic import Field, StrictBool, StrictInt, StrictStr, ValidationError

from twinrl.core.errors import FormatError
from twinrl.core.specs.options import Options, Size, explain
from twinrl.migrations.log_schemas import upgrade_log_schema

METADATA_KEY = "log_schema"
UNSEEN = -1.0
"""The code of a category that the schema does not list."""
ActionName = StrictBool | StrictInt | StrictStr
ActionForm = Literal["name", "one_hot", "multi_discrete", "map", "list", "number"]
PARAMETRIC_FORMS = ("map", "list", "number")


class Feature(Options):
    """One entry of a feature vector: a number, or the position of a text among `categories`."""

    name: str
    categories: tuple[str, ...] | None = None


class Image(Options):
    """A picture among a state's features, of shape `(height, width, channels)`."""

    name: str
    shape: tuple[Size, Size, Size]
    dtype: Literal["uint8", "float32"]

    @property
    def part(self) -> str:
        """Its key in a model's observation: its name, unless that is empty or taken by another part."""
        if not self.name:
            return "image"
        return f"{self.name}_image" if self.name in ("features", "candidates") else self.name


class LogSchema(Options):
    """The features and actions of a log, and how it writes them."""

    features: tuple[Feature, ...] = ()
    images: tuple[Image, ...] = ()
    state_field: str | None = None
    """The one field that holds the whole state, if there is one."""
    possible_field: str | None = None
    """The field that lists a record's possible actions, if there is one."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of numbers that the log writes as text."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """Other spellings of actions and categories, each with the label that it stands for."""

    action_form: ActionForm = "name"
    """How the log writes an action. A `map`, a `list` and a `number` describe it by features."""
    actions: tuple[ActionName, ...] = ()
    """The names of discrete actions, in the order of their indices."""
    possible_as_mask: bool = False
    """Whether possible actions are written as one flag for each action, and not as a list of names."""
    action_features: tuple[Feature, ...] = ()
    candidates: tuple[tuple[float, ...], ...] = ()
    """The action features to choose from when a record offers none."""
    max_candidates: int = 0
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    """The bounds of each action feature, for a model that gives continuous actions itself."""

    @property
    def chooses_candidates(self) -> bool:
        """Whether the model's action is a position among candidates, which are part of its observation."""
        return self.parametric and not self.action_low

    @property
    def parametric(self) -> bool:
        """Whether actions are described by features, and not by names."""
        return self.action_form in PARAMETRIC_FORMS

    @property
    def category_count(self) -> int:
        """How many numbers a model's one-hot categories add to one observation."""
        in_state, in_action = (
            sum(len(feature.categories or ()) for feature in each)
            for each in (self.features, self.action_features)
        )
        return in_state + in_action * self.max_candidates

    def parts(self) -> dict[str, spaces.Space[Any]]:
        """Return the space of each part of a model's observation: `features`, each image, and `candidates`."""
        parts: dict[str, spaces.Space[Any]] = {}
        if self.features or not self.images:  # With no features at all, a model reads one constant.
            parts["features"] = spaces.Box(-np.inf, np.inf, (len(self.features) or 1,), np.float32)
        for image in self.images:
            if image.dtype == "uint8":
                parts[image.part] = spaces.Box(0, 255, image.shape, np.uint8)
            else:
                parts[image.part] = spaces.Box(-np.inf, np.inf, image.shape, np.float32)
        if self.chooses_candidates:
            candidate = spaces.Box(-np.inf, np.inf, (len(self.action_features),), np.float32)
            parts["candidates"] = spaces.Sequence(candidate, stack=True)
        return parts

    def observation_space(self) -> spaces.Space[Any]:
        """Return a `Dict` of the parts, or the only part by itself."""
        parts = self.parts()
        return spaces.Dict(parts) if len(parts) > 1 else next(iter(parts.values()))

    def action_space(self) -> spaces.Space[Any]:
        """Return a `Discrete` space over the named actions, or over the positions of candidates; or else a `Box`."""
        if self.action_low:
            return spaces.Box(np.array(self.action_low, np.float32), np.array(self.action_high, np.float32))
        return spaces.Discrete(self.max_candidates if self.parametric else len(self.actions))


def observation(parts: dict[str, Any]) -> Any:
    """Return the observation that has these `parts`: their dict, or the only part by itself."""
    return parts if len(parts) > 1 else next(iter(parts.values()))


def schema_of(metadata: Mapping[str, Any]) -> LogSchema | None:
    """Return the schema in a model's metadata, or None if the model was not trained from a log."""
    if METADATA_KEY not in metadata:
        return None
    try:
        return LogSchema.model_validate(upgrade_log_schema(metadata[METADATA_KEY]))
    except ValidationError as error:
        raise FormatError(f"the model's record of its log is damaged: {explain(error)}") from None


def category_text(value: object) -> str:
    """Return the text that `value` has as a category: `3`, `3.0`, `" 3"` and `"3.0"` are one category."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = unicodedata.normalize("NFC", str(value).strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    # pandas writes a column of whole numbers this way once it has a blank.
    return text[:-2] if text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text) else text


def joint_action_name(components: Iterable[object]) -> str:
    """Return the name of a `MultiDiscrete` action, such as `[0, 2]`. It is valid JSON."""
    return f"[{', '.join(map(category_text, components))}]"


@functools.lru_cache(maxsize=1 << 15)
def name_key(name: str) -> str:
    """Return `name` without letter case and punctuation, so that `MDP ID`, `mdpId` and `mdp_id` match."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold())


def feature_path(parent: str, key: object) -> str:
    """Return the dotted name of the value at `key` in the map or list called `parent`."""
    return f"{parent}.{key}" if parent else str(key)
