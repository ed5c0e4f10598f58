"""Record what an environment renders."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from twinrl.core.errors import InputError, import_extra
from twinrl.core.ops import Array
from twinrl.core.seals import replacing_picture
from twinrl.envs.making import Env

# Players expect yuv420p, which needs even sides.
_VIDEO = "-pix_fmt yuv420p -vf pad=ceil(iw/2)*2:ceil(ih/2)*2"
# A palette for each frame keeps the colours true, and needs no second pass over the frames.
# By default, ffmpeg would then leave out each pixel that keeps its index, even though the palette has changed.
_GIF = "-vf split[a][b];[a]palettegen=stats_mode=single[palette];[b][palette]paletteuse=new=1 -gifflags 0"
_WRITERS = {".mp4": f"-c:v libx264 {_VIDEO}", ".webm": f"-c:v libvpx-vp9 {_VIDEO}", ".gif": _GIF}


@contextlib.contextmanager
def recording(env: Env, path: str | os.PathLike[str]) -> Iterator[Callable[[], None]]:
    """Yield a function that adds `env`'s present frame to the video at `path`, which appears when whole."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"{os.fspath(path)}: a video's name must end in one of {', '.join(_WRITERS)}.")
    if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
        raise InputError("a video needs an environment that renders with render_mode='rgb_array'.")
    ffmpeg = import_extra("imageio_ffmpeg", "video", "A video").get_ffmpeg_exe()
    with replacing_picture(path, "video") as draft, tempfile.TemporaryFile() as messages:
        fps = env.metadata.get("render_fps") or 30
        encoder = _Encoder(ffmpeg, fps, [*_WRITERS[suffix].split(), str(draft)], messages)
        try:
            yield lambda: encoder.add(np.asarray(env.render()))
        finally:
            status = encoder.close()
        if status:
            messages.seek(0)
            said = messages.read(300).decode(errors="replace").partition("\n")[0].rstrip(".")
            detail = f": {said}" if said else ""
            raise OSError(f"ffmpeg ended with status {status}{detail}")


class _Encoder:
    """Runs ffmpeg, since imageio's own writer ignores its status, and so a full disk."""

    def __init__(self, ffmpeg: str, fps: float, output: list[str], messages: IO[bytes]) -> None:
        self._start = [ffmpeg, *f"-v error -f rawvideo -pix_fmt rgb24 -r {fps}".split()]
        self._output = output
        self._messages = messages
        self._process: Any = None
        self._shape: tuple[int, ...] = ()

    def add(self, frame: Array) -> None:
        self._shape = self._shape or frame.shape
        if frame.shape[2:] != (3,) or frame.shape != self._shape:
            raise InputError(f"a video needs frames [height, width, 3] of one size, got {frame.shape}.")
        if self._process is None:
            height, width, _ = frame.shape
            command = [*self._start, "-s", f"{width}x{height}", "-i", "-", *self._output]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=self._messages)
        with contextlib.suppress(BrokenPipeError):  # `close` gives the status.
            self._process.stdin.write(frame.astype(np.uint8, copy=False).tobytes())

    def close(self) -> int:
        if self._process is None:
            return 0
        self._process.communicate()
        return int(self._process.returncode)
