"""Plant one fault in a design, and measure how far it moves the outputs."""

import copy
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.mutation.by_hand import ByHand, as_tensors
from benchmarks.mutation.designs import FILL, MAX_ITEMS, MEMORY, NORMS, Design, random_observations

TEN_TOLERANCES = 1e-4
_ROWS = 256
_STEPS = 8


class Fault(NamedTuple):
    """A faulty design, and the layer that holds the fault. A mask or a reset is no layer's work."""

    kind: str
    design: Design
    layer: str | None


def plant(design, rng):
    """Return a copy of `design` with one fault, of a kind that is drawn from those that it can have."""
    kinds = [kind for kind, (fits, _) in KINDS.items() if fits(design)]
    kind = kinds[rng.integers(len(kinds))]
    faulty = copy.deepcopy(design)
    return Fault(kind, faulty, KINDS[kind][1](faulty, rng))


def _choose(rng, items):
    return items[rng.integers(len(items))]


def _weights(design, smallest=1):
    """A `log_std` is left out, since it is in no layer of the hand-written module."""
    return [name for name, x in design.weights.items() if x.size >= smallest and "log_std" not in name]


def _multiply(factor):
    """The fault is in a whole weight, or as often in a single one of its entries."""

    def change(design, rng):
        name = _choose(rng, [name for name in _weights(design) if factor > 0 or "variance" not in name])
        entries = design.weights[name].reshape(-1)
        entries[rng.integers(entries.size) if rng.random() < 0.5 else slice(None)] *= factor
        return name.rpartition(".")[0]

    return change


def _permute(design, rng):
    name = _choose(rng, _weights(design, smallest=2))
    x = design.weights[name]
    design.weights[name] = np.roll(x, 1, _choose(rng, [axis for axis in range(x.ndim) if x.shape[axis] > 1]))
    return name.rpartition(".")[0]


def _swap_outputs(design, rng):
    layer = design.output_layers(_choose(rng, design.head_names()))[0]
    pair = rng.choice(design.actions, 2, replace=False)
    for key in ("kernel", "bias"):
        x = design.weights[f"{layer}.{key}"]
        x[..., pair] = x[..., pair[::-1]]
    return layer


def _layers_of(design, *types):
    return [index for index, layer in enumerate(design.layers) if layer["type"] in types]


def _change_epsilon(design, rng):
    index = _choose(rng, _layers_of(design, *NORMS))
    design.layers[index]["epsilon"] = 1e-3
    return f"encoder.inputs.x.layers.{index}"


def _change_padding(design, rng):
    design.layers[0]["padding"][rng.integers(2)] = [1, 0]
    return "encoder.inputs.x.layers.0"


def _swap_gates(design, rng):
    count = 4 if design.memory == "lstm" else 3
    order = np.arange(count)
    pair = rng.choice(count, 2, replace=False)
    order[pair] = pair[::-1]
    for name, x in design.weights.items():
        if name.startswith(MEMORY):
            gates = np.split(x, count, -1)
            design.weights[name] = np.concatenate([gates[index] for index in order], -1)
    return MEMORY


def _drop_mask(design, rng):
    design.drops = _choose(rng, ["legal"] * design.masked + ["items"] * bool(design.pool))


def _drop_reset(design, rng):
    design.drops = "reset"


KINDS = {
    "weight negated": (lambda design: True, _multiply(-1)),
    "weight permuted": (lambda design: True, _permute),
    "weight off by 1%": (lambda design: True, _multiply(1.01)),
    "outputs swapped": (lambda design: True, _swap_outputs),
    "epsilon": (lambda design: _layers_of(design, *NORMS), _change_epsilon),
    "padding": (lambda design: _layers_of(design, "conv2d"), _change_padding),
    "gate order": (lambda design: design.memory, _swap_gates),
    "mask dropped": (lambda design: design.masked or design.pool, _drop_mask),
    "memory not reset": (lambda design: design.memory, _drop_reset),
}
"""For each kind of fault: whether a design can have it, and the function that plants it and names its layer."""


def build_faulty(design):
    """Return a twinrl model on torch with the design's fault. Hooks drop what a spec cannot."""
    model = design.build("torch")

    def drop_mask(_, arguments, keywords):
        obs = dict(keywords["obs"])
        if design.drops == "legal":
            obs["legal"] = np.ones_like(obs["legal"])
        else:
            obs["items"] = obs["items"] | {"length": np.full_like(obs["items"]["length"], MAX_ITEMS)}
        return arguments, keywords | {"obs": obs}

    def drop_episode_starts(_, arguments):
        x, state, _, valid = arguments
        return x, state, None, valid

    if design.drops == "reset":
        model.get_submodule(MEMORY).register_forward_pre_hook(drop_episode_starts)
    elif design.drops:
        model.register_forward_pre_hook(drop_mask, with_kwargs=True)
    return model


def movement(design, faulty, rng):
    """Return how far the fault moves the component that it moves most, as a share of that component's largest value.

    The hand-written module computes it in float64. Masked places stay out of a component's scale.
    """
    batch_shape = (_ROWS // _STEPS, _STEPS) if design.memory else (_ROWS,)
    obs = as_tensors(random_observations(design, rng, batch_shape), torch.float64)
    with torch.no_grad():
        right, wrong = (ByHand(each).double()(obs) for each in (design, faulty))
    moves = []
    for key in right:
        a, b = (outputs[key].numpy().reshape(_ROWS, -1) for outputs in (right, wrong))
        is_masked = a < FILL / 2
        changes = np.where(is_masked & (b < FILL / 2), 0, np.abs(a - b))
        moves.append((changes.max(0) / np.where(is_masked, 0, np.abs(a)).max(0)).max())
    return float(max(moves))
