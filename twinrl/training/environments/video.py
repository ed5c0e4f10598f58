"""Record what an environment renders."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from twinrl.core.errors import InputError, OverwriteError, import_extra
from twinrl.core.files import replacing
from twinrl.training.environments.making import Env

_WRITERS = {".mp4": "libx264", ".webm": "libvpx-vp9", ".gif": "gif"}


@contextlib.contextmanager
def recording(env: Env, path: str | os.PathLike[str]) -> Iterator[Callable[[], None]]:
    """Yield a function that adds the present frame. Frames are streamed; the file appears when whole."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"{os.fspath(path)}: a video's name must end in one of {', '.join(_WRITERS)}.")
    if Path(path).is_dir():
        raise OverwriteError(f"{os.fspath(path)}: is a folder. Name a file for the video.")
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        raise InputError("a video needs an environment that renders with render_mode='rgb_array'.")
    ffmpeg = import_extra("imageio_ffmpeg", "video", "A video")
    with replacing(path) as draft, contextlib.ExitStack() as stack:
        writer = None

        def add_frame() -> None:
            nonlocal writer
            frame = np.ascontiguousarray(env.render(), dtype=np.uint8)
            if writer is None:
                writer = ffmpeg.write_frames(
                    draft,
                    (frame.shape[1], frame.shape[0]),
                    fps=env.metadata.get("render_fps") or 30,
                    codec=_WRITERS[suffix],
                    pix_fmt_out="rgb8" if suffix == ".gif" else "yuv420p",
                    macro_block_size=2,
                    ffmpeg_log_level="error",
                )
                stack.callback(writer.close)
                writer.send(None)
            writer.send(frame)

        yield add_frame
