"""Decide which output of a network or a file stands for which output of the other side."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from twinrl.core.errors import InputError
from twinrl.core.ops import Array
from twinrl.parity.comparing import compare
from twinrl.parity.report import LOG_PROBS, PROBABILITIES

UNCLIPPED = "action before clipping"
BESIDE_THE_POLICY = ("value", "log_prob", "log_std", "std")
"""The results of a model that say nothing of its best action."""
_MEANINGS = {
    **dict.fromkeys(("logits", "action_logits"), ("dist_inputs", LOG_PROBS, "logits")),
    **dict.fromkeys(("probs", "action_probs"), (PROBABILITIES,)),
    **dict.fromkeys(("mu", "loc", "means"), ("mean", UNCLIPPED, "action")),
    **dict.fromkeys(("logstd", "log_sigma"), ("log_std",)),
    **dict.fromkeys(("sigma", "stddev"), ("std",)),
    **dict.fromkeys(("v", "vf", "values", "state_value"), ("value",)),
    "actions": ("action",),
    "q": ("q_values",),
}
"""What the usual names of outputs stand for."""
_UNRELATED = 0.1
"""Among errors of this size and more, the least says nothing about which output was meant."""


def fits(a: Array, b: Array) -> bool:
    """Return whether two outputs have the same rows, as many values in each, and floats in both or in neither."""
    return (
        0 < a.size == b.size and a.shape[:1] == b.shape[:1] and (a.dtype.kind == "f") == (b.dtype.kind == "f")
    )


def meanings_of(name: str) -> tuple[str, ...]:
    """Return the results of a built model that an output called `name` may stand for."""
    return (name, *_MEANINGS.get(name.lower(), ()))


def pair_outputs(
    found: Mapping[str, Array],
    expected: Mapping[str, Array],
    named: Mapping[str, Sequence[str]],
    likeliest: Collection[str] = (),
) -> dict[str, str]:
    """Return, for each of the outputs `found` that has one, the name of its counterpart among those `expected`.

    Args:
        found: The outputs to pair.
        expected: All that they may be.
        named: The counterparts that an output's name or position allows. If any of them `fits`, values never
            overrule that. Each other output is paired with the nearest that fits.
        likeliest: The names in `expected` to prefer, where the values do not decide.
    """
    fitting = {name: [own for own in expected if fits(expected[own], x)] for name, x in found.items()}
    bound = {name: [own for own in fitting[name] if own in named.get(name, ())] for name in found}
    taken = {allowed[0] for allowed in bound.values() if len(allowed) == 1}
    distances = {}
    for name, x in found.items():
        for own in bound[name] or [own for own in fitting[name] if own not in taken]:
            distances[name, own] = _distance(expected[own], x)

    def rank(pair: tuple[str, str]) -> tuple[float, bool, bool]:
        name, own = pair
        return distances[pair], name != own, own not in likeliest

    pairs: dict[str, str] = {}
    for name, own in sorted(distances, key=rank):
        if name not in pairs and own not in pairs.values():
            pairs[name] = own
    return {name: pairs[name] for name in found if name in pairs}


def _distance(expected: Array, found: Array) -> float:
    """Return the mean error, so that a few wrong values do not make an output look like another."""
    errors = compare({"": expected}, {"": found.reshape(expected.shape)}, _UNRELATED).errors[""]
    return min(float(np.minimum(errors, 1).mean()), _UNRELATED)


def describe_outputs(outputs: Mapping[str, Array]) -> str:
    return ", ".join(f"{name} [{', '.join(['?', *map(str, x.shape[1:])])}]" for name, x in outputs.items())


def refuse_unpaired(owner: str, unpaired: Sequence[str], compared: Collection[str]) -> None:
    """Refuse the outputs of `owner` that have no counterpart, since a verdict would say nothing of them.

    Args:
        owner: What the message calls the network or the file.
        unpaired: Those outputs, as the message names them. With none, nothing happens.
        compared: The names of its other outputs, which agree.
    """
    if unpaired:
        raise InputError(
            f"{owner}'s {' and '.join(unpaired)} cannot be paired with a tensor that the other side gives, so parity "
            f"cannot be shown. The rest agrees: {', '.join(compared)}. Check a form that gives only those."
        )
