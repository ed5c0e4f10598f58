"""TensorFlow's variables, as graph mode names them or as eager mode lists them."""

import re
from abc import ABC, abstractmethod

from twinrl.core.errors import FormatError, UnsupportedError
from twinrl.core.ops import Array, Shape

_NOT_OF_THE_MODEL = re.compile(r"(^|/)(target_\w+|tower\w*)/|/(Adam|RMSProp|Momentum)(_\d+)?$")
_PLAIN_Q_LAYER = re.compile(
    r"(?:.*?(?P<value>state_value)/|.*/)?(?P<kind>hidden|dense)_?(?P<number>\d*)(?P<copy>_\d+)?/(?P<part>kernel|bias)"
)
_TOO_FEW = "the config contradicts the weights: they end before the layers that it asks for."


class KerasWeights(ABC):
    """Each variable can be taken once. Take them in the order in which Keras lists them, to serve both forms."""

    are_named: bool

    def __init__(self) -> None:
        self._shapes_taken: list[Shape] = []

    def take_next(self, count: int) -> list[Array]:
        """Return the next variables, for layers that Keras names by a counter."""
        if len(self.left()) < count:
            raise FormatError(_TOO_FEW)
        taken = self._remove_first(count)
        self._shapes_taken += [array.shape for array in taken]
        return taken

    def has_more_layers(self) -> bool:
        """Return whether anything is left but a target network: a second copy of what `take_next` has given."""
        return sorted(array.shape for array in self.left()) not in ([], sorted(self._shapes_taken))

    @abstractmethod
    def has(self, layer: str) -> bool:
        """Return whether a layer of this name is left. A list cannot tell."""

    @abstractmethod
    def take(self, layer: str, *variables: str) -> list[Array]:
        """Return these variables of the layer that RLlib calls `layer`."""

    @abstractmethod
    def _remove_first(self, count: int) -> list[Array]: ...

    @abstractmethod
    def left(self) -> list[Array]:
        """Return the variables that have not been taken, without taking them."""

    @abstractmethod
    def check_all_used(self) -> None: ...


class ListedWeights(KerasWeights):
    are_named = False

    def __init__(self, weights: list[Array]) -> None:
        super().__init__()
        self._left = list(weights)

    def has(self, layer: str) -> bool:
        return False

    def take(self, layer: str, *variables: str) -> list[Array]:
        return self.take_next(len(variables))

    def _remove_first(self, count: int) -> list[Array]:
        taken, self._left = self._left[:count], self._left[count:]
        return taken

    def left(self) -> list[Array]:
        return self._left

    def check_all_used(self) -> None:
        if self.has_more_layers():
            raise FormatError(
                f"the config contradicts the weights: {len(self._left)} arrays are left after the layers that it "
                "asks for. Eager TensorFlow saves no names, so the config must be the run's own."
            )


class NamedWeights(KerasWeights):
    """A second layer called `fc_1` is `fc_1_1` in a graph, and so on. The scopes before a name vary."""

    are_named = True

    def __init__(self, weights: dict[str, Array]) -> None:
        super().__init__()
        named = {name.removesuffix(":0"): value for name, value in weights.items()}
        self._left = {name: value for name, value in named.items() if not _NOT_OF_THE_MODEL.search(name)}
        self._taken_layers: set[str] = set()

    def _find(self, layer: str, variable: str) -> list[str]:
        """Return the names of this variable in each layer called `layer`, from the first that was made."""
        inside = rf"/(?:\w+/)?{variable}" if variable else ""
        pattern = re.compile(rf"(?:.*/)?{layer}(?:_(\d+))?{inside}")
        matches = [match for match in map(pattern.fullmatch, self._left) if match]
        return [match[0] for match in sorted(matches, key=lambda match: int(match[1] or 0))]

    def has(self, layer: str) -> bool:
        return bool(self._find(layer, r"\w+") or self._find(layer, ""))

    def take(self, layer: str, *variables: str) -> list[Array]:
        self._taken_layers.add(layer)
        taken = []
        for variable in variables:
            names = self._find(layer, variable)
            if not names:
                raise FormatError(
                    f"the layer {layer} is missing, so this is not a network that RLlib builds."
                )
            taken.append(self._left.pop(names[0]))
        return taken

    def _remove_first(self, count: int) -> list[Array]:
        return [self._left.pop(name) for name in self._names_left()[:count]]

    def _names_left(self) -> list[str]:
        """Further copies of a layer that has been taken belong to a target network."""
        copies = {name for layer in self._taken_layers for name in self._find(layer, r"\w+")}
        # Scalars are counters and schedules.
        names = [name for name, array in self._left.items() if name not in copies and array.ndim]
        return sorted(names, key=_place_in_q_head) if all(map(_PLAIN_Q_LAYER.fullmatch, names)) else names

    def left(self) -> list[Array]:
        return [self._left[name] for name in self._names_left()]

    def check_all_used(self) -> None:
        if self.has_more_layers():
            raise UnsupportedError(
                f"the weight {self._names_left()[0]} belongs to no layer that twinrl knows."
            )


def _place_in_q_head(name: str) -> tuple[int, ...]:
    """Sort by this to put plain dense layers in the order in which they were made, however they were saved."""
    match = _PLAIN_Q_LAYER.fullmatch(name)
    assert match is not None
    return (
        bool(match["copy"]),
        bool(match["value"]),
        match["kind"] == "dense",
        int(match["number"] or 0),
        match["part"] == "bias",
    )
