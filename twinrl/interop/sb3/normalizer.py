"""A saved `VecNormalize`, as the `normalize` preprocessor."""

import math
import os
from typing import Any

from twinrl.core.errors import FormatError, InputError, UnsupportedError
from twinrl.core.files import read_bytes
from twinrl.core.ops import Array
from twinrl.core.spaces import tree
from twinrl.interop import pickles
from twinrl.interop.pickles import Record
from twinrl.interop.sb3.archive import MAX_SETTINGS_BYTES, reading
from twinrl.interop.sb3.spaces import Spaces, is_pixels

_CLASS = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"


def read_vecnormalize(
    path: str | os.PathLike[str], spaces: Spaces
) -> tuple[list[dict[str, Any]], dict[str, Array]]:
    """The spec's `preprocessors` and their weights. Both are empty if only rewards were normalised."""
    content = read_bytes(path, MAX_SETTINGS_BYTES)
    with reading(path):
        saved = pickles.read_pickle(content)
        if not (isinstance(saved, Record) and saved.name == _CLASS):
            raise pickles.not_allowed(saved, "a VecNormalize")
        state = pickles.mapping(saved.state)
        if not state["norm_obs"]:
            return [], {}
        moments = state["obs_rms"]
        by_path: dict[tree.Path, Any] = (
            {(): moments}
            if isinstance(moments, Record)
            else {(key,): running for key, running in pickles.mapping(moments).items()}
        )
        clip, epsilon = (float(pickles.array(state[key])) for key in ("clip_obs", "epsilon"))
        spec = {
            "type": "normalize",
            "keys": list(by_path),
            "clip": None if clip == math.inf else clip,
            "epsilon": epsilon,
        }
        return [spec], {
            tree.dotted("preprocessors.0", (*leaf, name)): x
            for leaf, running in by_path.items()
            for name, x in _statistics(running, leaf, spaces).items()
        }


def _statistics(running: Record, path: tree.Path, spaces: Spaces) -> dict[str, Array]:
    mean, variance, count = (pickles.array(running.state[key]) for key in ("mean", "var", "count"))
    if not (variance >= 0).all():
        raise FormatError("damaged: a variance is negative or NaN.")
    saved, taken = (dict(tree.leaves(space)).get(path) for space in (spaces.saved, spaces.taken))
    name = tree.dotted("obs", path)
    if saved is None or taken is None or mean.shape != saved.shape:
        raise InputError(
            f"has statistics of shape {mean.shape} for {name}, but the agent takes {spaces.saved!s:.200}. "
            "They are another agent's, or frames were stacked after normalising, which cannot be imported."
        )
    if is_pixels(saved):
        raise UnsupportedError(
            f"it normalises the image {name}, which the agent then still takes for pixels from 0 to 255."
        )
    if taken.shape != saved.shape:
        mean, variance = mean.transpose(1, 2, 0), variance.transpose(1, 2, 0)
    return {"mean": mean, "variance": variance, "count": count}
