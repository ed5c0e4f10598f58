"""Let a run's model read the candidates that its head chooses among, wherever the spec leaves that open."""

from twinrl.core.encoders.multi_input import MultiInput
from twinrl.core.encoders.sets import Set
from twinrl.core.graph.encoder import IGNORE, Encoder
from twinrl.core.model.spec import ModelSpec, ValueTower
from twinrl.core.spaces import tree
from twinrl.core.spaces.tree import Path, Space
from twinrl.core.specs.places import at

_HIDDEN = (64, 64)


def with_candidates_in_view(spec: ModelSpec, observation_space: Space, may_change_encoder: bool) -> ModelSpec:
    """Return `spec` with a `set` for the candidates in its encoder, so that the memory and the value know them too.

    Only a `multi_input` can take a further part. Beside any other encoder, the value gets a tower of its own.
    """
    head = spec.head
    if head is None or not head.candidate_keys():
        return spec
    readers = _readers(spec, observation_space)

    def reading(encoder: Encoder | None) -> Encoder | None:
        for path, reader in readers.items():
            encoder = _reading(encoder, observation_space, path, reader, _HIDDEN)
        return encoder

    tower = spec.value_tower
    value_encoder = tower.encoder if isinstance(tower, ValueTower) else None
    if not _takes_parts(value_encoder):  # It gets all that the policy's encoder sees.
        return spec
    if may_change_encoder and _takes_parts(spec.encoder):
        spec = spec.replace(encoder=reading(spec.encoder))
        if value_encoder is None:
            return spec
    if not head.has_value() or (isinstance(tower, str) and "value_tower" in spec.model_fields_set):
        return spec
    own = tower if isinstance(tower, ValueTower) else ValueTower()
    return spec.replace(value_tower=own.replace(encoder=reading(value_encoder)))


def _takes_parts(encoder: Encoder | None) -> bool:
    return encoder is None or isinstance(encoder, MultiInput)


def _readers(spec: ModelSpec, observation_space: Space) -> dict[Path, Set]:
    """Return an encoder for each `Sequence` of candidates. It encodes one as the head does, if the spec says how."""
    assert spec.head is not None
    branch = spec.head.branches()[0]
    readers = {}
    for part, key in branch.candidate_keys().items():
        options = branch if part == () else getattr(branch, "candidates", {})[part]
        with at("head", *(() if part == () else ("candidates", str(part))), "candidates_key"):
            path, _ = tree.find(observation_space, key)
        readers[path] = Set(element=getattr(options, "candidate_encoder", None), with_length=True)
    return readers


def _reading(
    encoder: Encoder | None, space: Space, path: Path, reader: Set, hidden: tuple[int, ...]
) -> Encoder:
    """Return an encoder for `space` in which `reader` reads the part at `path`, unless `encoder` says otherwise."""
    if not path:
        if isinstance(encoder, Set) and encoder.max_length == tree.DEFAULT_MAX_LENGTH:
            # A default model has this length written out, and the actions have since decided it.
            return Set(**{name: value for name, value in encoder if name != "max_length"})
        return encoder or reader.replace(hidden=hidden)
    encoder = encoder or MultiInput(hidden=hidden)
    if not isinstance(encoder, MultiInput):
        return encoder
    key, part = tree.find_child(space, path[0])
    with at("encoder", "inputs"):
        name = next((name for name in encoder.inputs if tree.find_child(space, name)[0] == key), str(key))
    written = encoder.inputs.get(name)
    if written == IGNORE:
        return encoder
    return encoder.replace(inputs=encoder.inputs | {name: _reading(written, part, path[1:], reader, ())})
