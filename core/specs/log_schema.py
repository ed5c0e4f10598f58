"""What a log's columns mean. A model trained from a log carries this, so that it can take raw records."""

import unicodedata
from typing import Literal

import numpy as np
from pydantic import StrictInt, StrictStr

from twinrl.core.specs.options import Options, Size

MISSING = float(np.finfo(np.float32).min)
"""Stands for a missing feature in an observation, where a NaN would be refused."""
UNSEEN = -1.0
"""The code of a category that the schema does not list."""


class Feature(Options):
    """One entry of a feature vector: a number, or the position of a text among `categories`."""

    name: str
    categories: tuple[str, ...] | None = None


class Image(Options):
    name: str
    shape: tuple[Size, Size, Size]
    dtype: Literal["uint8", "float32"]


class LogSchema(Options):
    features: tuple[Feature, ...] = ()
    images: tuple[Image, ...] = ()
    state_field: str | None = None
    """The one field that holds the whole state, if there is one."""
    possible_field: str | None = None

    action_form: Literal["name", "one_hot", "map", "list", "number"] = "name"
    """How the log writes an action. The last three describe it by features."""
    actions: tuple[StrictInt | StrictStr, ...] = ()
    """The names of discrete actions, in the order of their indices."""
    possible_as_mask: bool = False
    action_features: tuple[Feature, ...] = ()
    candidates: tuple[tuple[float, ...], ...] = ()
    """The action features to choose from when a record offers none."""
    max_candidates: int = 0

    @property
    def parametric(self) -> bool:
        return self.action_form in ("map", "list", "number")


def category_text(value: object) -> str:
    """The text that a value has as a category: `3`, `3.0` and `" 3"` are one category."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip())


def feature_path(parent: str, key: object) -> str:
    """The name of a value inside a map or a list."""
    return f"{parent}.{key}" if parent else str(key)
