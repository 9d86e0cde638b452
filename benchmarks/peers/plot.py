"""The results as one SVG: tierkv's ratio to the best peer, for each path and prefix."""

import itertools
import math
from collections.abc import Iterable
from html import escape

from benchmarks.peers.results import Row

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 860, 330, 690, 64, 19
_AHEAD, _BEHIND = "#1b6ca8", "#c8501e"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _line(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<path d="M{x:.1f} {top:.0f}V{bottom:.0f}" stroke="{colour}"/>'


def svg(rows: Iterable[Row]) -> str:
    rows = [row for row in rows if row.of_peer]
    powers = [math.log2(row.of_peer) for row in rows]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([2, *powers]))

    def x(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - low) / (high - low) * (_RIGHT - _LEFT)

    marks, y = [], _TOP
    for title, group in itertools.groupby(rows, lambda row: row.measure.title):
        marks.append(_text(16, y + 13, title, 'font-weight="bold"'))
        for row in group:
            start, end = sorted((x(1), x(row.of_peer)))
            colour = _AHEAD if row.of_peer >= 1 else _BEHIND
            marks += [
                _text(_LEFT - 10, y + 13, row.case.title, 'text-anchor="end"'),
                f'<rect x="{start:.1f}" y="{y + 3}" width="{end - start:.1f}" height="{_LINE - 6}" fill="{colour}"/>',
                _text(_RIGHT + 12, y + 13, f"{row.of_peer:.2f}x {row.best_peer}"),
            ]
            y += _LINE
        y += 10
    axis = [
        _line(x(2**power), _TOP - 4, y - 6, "#ddd" if power else "#555")
        + _text(x(2**power), y + 8, f"{2**power:g}x", 'text-anchor="middle"')
        for power in range(low, high + 1)
    ]
    key = "Right of 1x, tierkv is ahead."
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 22}" font-family="sans-serif" '
            'font-size="12" fill="#222"><rect width="100%" height="100%" fill="white"/>',
            _text(16, 26, "tierkv against the best peer on each path", 'font-size="16" font-weight="bold"'),
            _text(16, 45, key, 'fill="#555"'),
            *axis,
            *marks,
            "</svg>\n",
        )
    )
