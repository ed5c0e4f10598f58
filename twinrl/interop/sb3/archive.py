"""Read what Stable-Baselines3 saves, with neither it nor torch, and without running any pickle."""

import base64
import functools
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

from twinrl.core.errors import FormatError
from twinrl.core.files import read_bytes
from twinrl.interop import damage, pickles
from twinrl.interop.torch_files import read_state_dict

reading = functools.partial(damage.reading, library="Stable-Baselines3")


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    if name not in archive.namelist():
        raise FormatError(f"holds no {name}, so it is damaged or not from Stable-Baselines3.")
    return damage.zip_member(archive, name, limit)


class Archive:
    """An agent's `.zip`, read from `path`: its settings, and its policy's `weights` by their torch names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Stable-Baselines3 adds the suffix on saving and on loading, so people leave it out.
        with_suffix = f"{os.fspath(path)}.zip"
        if not os.path.isfile(path) and os.path.isfile(with_suffix):
            path = with_suffix
        self.path = Path(path)
        content = read_bytes(path, damage.MAX_FILE_BYTES)
        with reading(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
            self._settings = dict(json.loads(_member(archive, "data", damage.MAX_SETTINGS_BYTES)))
            self.weights = read_state_dict(_member(archive, "policy.pth", damage.MAX_WEIGHT_BYTES))

    def has(self, key: str) -> bool:
        """Return whether the setting `key` is there and is not null."""
        return self._settings.get(key) is not None

    def setting(self, key: str) -> Any:
        """Return the setting `key`: a JSON value, or the records of a pickled one."""
        value = self._settings[key]
        if isinstance(value, dict) and ":serialized:" in value:
            return pickles.read_pickle(base64.b64decode(value[":serialized:"]))
        return value
