"""Boxes of text in rows, joined by arrows, as an SVG image."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from twinrl.core.text import printable

# In pixels.
_FONT_SIZE = 12
_CHARACTER_WIDTH = 7.3
_LINE_HEIGHT = 17
_PADDING = 10
_GAP = 36
_INK = "#222222"


@dataclass(eq=False)
class Box:
    """A title over lines of text, on the colour `fill`. An arrow comes from each of `sources`, a level above."""

    title: str
    lines: Sequence[str]
    fill: str
    sources: Sequence["Box"]


class _Frame(NamedTuple):
    left: float
    top: float
    width: float
    height: float


def draw_levels(levels: Sequence[Sequence[Box]], caption: str) -> str:
    """Return an image of `levels`, one under another and each centred, with `caption` at the foot."""
    level_widths = [sum(map(_width, level)) + _GAP * (len(level) - 1) for level in levels]
    width = max(*level_widths, _text_width(caption)) + 2 * _PADDING

    frames: dict[Box, _Frame] = {}
    top = _PADDING
    for level, level_width in zip(levels, level_widths, strict=True):
        left = (width - level_width) / 2
        level_height = max(len(box.lines) + 1 for box in level) * _LINE_HEIGHT + _PADDING
        for box in level:
            frames[box] = _Frame(left, top, _width(box), level_height)
            left += _width(box) + _GAP
        top += level_height + _GAP

    shapes = [f'<rect width="{width:.0f}" height="{top}" fill="white"/>']
    for box, frame in frames.items():
        shapes += _box(box, frame)
        for index, source in enumerate(box.sources, 1):
            shapes += _arrow(frames[source], frame, along=index / (len(box.sources) + 1))
    shapes.append(_text(caption, _PADDING, top - _PADDING))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{top}" role="img" '
        f'font-family="monospace" font-size="{_FONT_SIZE}">{"".join(shapes)}</svg>'
    )


def _text_width(text: str) -> float:
    return len(printable(text)) * _CHARACTER_WIDTH


def _width(box: Box) -> float:
    return max(map(_text_width, (box.title, *box.lines))) + 2 * _PADDING


def _text(text: str, left: float, baseline: float, weight: str = "normal") -> str:
    content = html.escape(printable(text)).replace(" ", "&#160;")  # A run of plain spaces would collapse.
    return f'<text x="{left:.0f}" y="{baseline:.0f}" font-weight="{weight}" fill="{_INK}">{content}</text>'


def _box(box: Box, frame: _Frame) -> list[str]:
    outline = (
        f'<rect x="{frame.left:.0f}" y="{frame.top:.0f}" width="{frame.width:.0f}" height="{frame.height:.0f}" '
        f'rx="6" fill="{box.fill}" stroke="{_INK}"/>'
    )
    left = frame.left + _PADDING
    title = _text(box.title, left, frame.top + _LINE_HEIGHT, "bold")
    lines = [_text(line, left, frame.top + number * _LINE_HEIGHT) for number, line in enumerate(box.lines, 2)]
    return [outline, title, *lines]


def _arrow(source: _Frame, target: _Frame, along: float) -> list[str]:
    """Return an arrow from the foot of `source` to the point that is `along` the top of `target`, from 0 to 1."""
    start_x = round(source.left + source.width / 2)
    start_y = round(source.top + source.height)
    x = round(target.left + target.width * along)
    y = round(target.top)
    middle = (start_y + y) // 2
    curve = f"M{start_x},{start_y} C{start_x},{middle} {x},{middle - 6} {x},{y - 6}"
    return [
        f'<path d="{curve}" fill="none" stroke="{_INK}"/>',
        f'<polygon points="{x - 4},{y - 7} {x + 4},{y - 7} {x},{y}" fill="{_INK}"/>',
    ]
