"""Honour the mask that a Keras layer such as `Masking` attaches to the observations.

A Keras mask may skip any step, and `lengths` only the last ones. So a row's real steps are moved to its front for
the call, and the outputs are moved back.
"""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from twinrl.core.errors import InputError
from twinrl.core.execution.runtime import Outputs
from twinrl.core.model.inputs import Inputs
from twinrl.core.model.plan import Plan
from twinrl.core.ops import Nest, Tensor
from twinrl.tf_backend import compat


def masks_in(obs: Nest) -> list[Tensor]:
    """Return the masks of the tensors in a nest."""
    if isinstance(obs, Mapping | list | tuple):
        return [
            mask for part in (obs.values() if isinstance(obs, Mapping) else obs) for mask in masks_in(part)
        ]
    mask = compat.get_mask(obs) if tf.is_tensor(obs) else None
    return [] if mask is None else [mask]


def run_masked(plan: Plan, run: Callable[[Inputs], Outputs], inputs: Inputs, masks: list[Tensor]) -> Outputs:
    """Return `run(inputs)`, where a step that every mask leaves out does not reach the memory.

    Args:
        inputs: As `Plan.gather` gives them.
        masks: Booleans `[B, T]`, false for padding.
    """
    if not plan.has_memory or any(len(mask.shape) != 2 for mask in masks):
        raise InputError(
            "obs carries a Keras mask, which only a model with memory can follow, and only with one flag for each "
            "step. Remove the masking layer. Mark padded steps with lengths=, and pad items as a Sequence."
        )
    is_real = functools.reduce(tf.logical_or, [tf.cast(mask, tf.bool) for mask in masks])
    if "lengths" in inputs:
        is_real &= tf.sequence_mask(tf.cast(inputs["lengths"], tf.int32), tf.shape(is_real)[1])
    real_so_far = tf.cumsum(tf.cast(is_real, tf.int32), axis=1)
    real_first = tf.argsort(tf.cast(~is_real, tf.int32), axis=1, stable=True)

    packed = {"lengths": real_so_far[:, -1]}
    for name, x in inputs.items():
        if name.startswith(("state.", "noise.")):
            packed[name] = x
        elif name != "lengths":
            packed[name] = tf.gather(x, real_first, batch_dims=1)
    outputs = run(packed)
    latest_real = tf.maximum(real_so_far - 1, 0)
    for name in outputs.keys() - {"state"}:
        outputs[name] = tf.gather(outputs[name], latest_real, batch_dims=1)
        compat.set_mask(outputs[name], is_real)
    return outputs
