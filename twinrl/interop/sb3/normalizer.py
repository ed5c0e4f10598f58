"""A saved `VecNormalize`, as the `normalize` preprocessor."""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from twinrl.core.errors import FormatError, InputError, UnsupportedError
from twinrl.core.files import read_bytes
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.interop import pickles
from twinrl.interop.damage import MAX_SETTINGS_BYTES
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.archive import reading
from twinrl.interop.sb3.spaces import AgentSpaces, is_pixels

_CLASS = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"


def find_beside(agent: Path) -> Path | None:
    """Return the `VecNormalize` file that can only be this agent's: one named after it, or one beside it alone."""
    folder, stem = agent.parent, agent.stem
    named_after_it = [
        f"{stem}.vecnormalize.pkl",
        f"{stem}_vecnormalize.pkl",
        f"{stem}/vecnormalize.pkl",  # RL Zoo's.
        re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", stem, count=1),  # `CheckpointCallback`'s.
    ]
    for name in named_after_it:
        if (folder / name).is_file():
            return folder / name
    if any(other.name != agent.name for other in folder.glob("*.zip")):
        return None
    found = [file for file in folder.glob("*.pkl") if _holds_a_vecnormalize(file)]
    if len(found) > 1:
        raise InputError(
            f"{found[0].name} and {found[1].name} both lie beside it. Pick one with --vecnormalize."
        )
    return found[0] if found else None


def _holds_a_vecnormalize(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return b"VecNormalize" in stream.read(100)  # A pickle starts with its class's name.


def seems_normalized(seen: object, original: object, space: tree.Space) -> bool:
    """Return whether a pickled batch of observations has been through a `VecNormalize`.

    Args:
        seen: The batch, as the agent got it.
        original: A batch as the environment gave it, perhaps a step earlier.
    """
    for path, leaf in tree.leaves(space):
        if isinstance(leaf, Box):
            x, raw = (
                pickles.array(pickles.mapping(each)[path[0]] if path else each) for each in (seen, original)
            )
            has_been_cast = x.dtype == np.float32 and raw.dtype == leaf.dtype != np.float32
            if has_been_cast or (_is_outside(x, leaf) and not _is_outside(raw, leaf)):
                return True
    return False


def _is_outside(x: Array, box: Box) -> bool:
    """Some environments overstep their bounds a little. Normalised values are of about unit size."""
    margin = 0.1 * np.minimum(box.high.astype(float) - box.low, 1)
    return bool(((x < box.low - margin) | (x > box.high + margin)).any())


def read_vecnormalize(
    path: str | os.PathLike[str], spaces: AgentSpaces
) -> tuple[list[dict[str, Any]], dict[str, Array]]:
    """Read the `VecNormalize` at `path`, for an agent that has these `spaces`.

    Returns:
        The spec's `preprocessors`, and their canonical weights. Both are empty if only rewards were normalised.
    """
    content = read_bytes(path, MAX_SETTINGS_BYTES)
    with reading(path):
        saved = pickles.read_pickle(content)
        if not (isinstance(saved, Record) and saved.name == _CLASS):
            raise pickles.not_allowed(saved, "a VecNormalize")
        state = pickles.mapping(saved.state)
        if not state["norm_obs"]:
            return [], {}
        if isinstance(state["obs_rms"], Record):
            moments_by_path: dict[tree.Path, Record] = {(): state["obs_rms"]}
        else:  # For a Dict space, there is one `RunningMeanStd` for each normalised key.
            moments_by_path = {(key,): moments for key, moments in pickles.mapping(state["obs_rms"]).items()}
        clip = float(pickles.array(state["clip_obs"]))
        spec = {
            "type": "normalize",
            "keys": list(moments_by_path),
            "clip": None if clip == math.inf else clip,
            "epsilon": float(pickles.array(state["epsilon"])),
        }
        weights = {}
        for part, moments in moments_by_path.items():
            for name, array in _statistics(moments, part, spaces).items():
                weights[tree.dotted("preprocessors.0", (*part, name))] = array
        return [spec], weights


def _statistics(moments: Record, path: tree.Path, spaces: AgentSpaces) -> dict[str, Array]:
    """Return the preprocessor's weights for the observation's part at `path`, from its `RunningMeanStd`."""
    mean, variance, count = (pickles.array(moments.state[key]) for key in ("mean", "var", "count"))
    if not (variance >= 0).all():
        raise FormatError("damaged: a variance is negative or NaN.")
    saved = dict(tree.leaves(spaces.saved)).get(path)
    model_part = dict(tree.leaves(spaces.observations)).get(path)
    name = tree.dotted("obs", path)
    if saved is None or model_part is None or mean.shape != saved.shape:
        raise InputError(
            f"has statistics of shape {mean.shape} for {name}, but the agent takes {spaces.saved!s:.200}. "
            "They are another agent's, or frames were stacked after normalising, which cannot be imported."
        )
    if is_pixels(saved):
        raise UnsupportedError(
            f"it normalises the image {name}, which the agent then still takes for pixels from 0 to 255."
        )
    if model_part.shape != saved.shape:
        mean = mean.transpose(1, 2, 0)
        variance = variance.transpose(1, 2, 0)
    return {"mean": mean, "variance": variance, "count": count}
