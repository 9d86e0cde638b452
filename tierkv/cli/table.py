"""Tables and text for a terminal."""

import sys
import textwrap
from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns align left and the others right. Control characters in a cell are escaped."""
    cells = [[printable(f"{c:,}" if isinstance(c, int) else str(c)) for c in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(c.ljust(widths[i]) if i < left else c.rjust(widths[i]) for i, c in enumerate(row)).rstrip()
        for row in cells
    )


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wrapped(text: str, lead: str = "") -> str:
    return textwrap.fill(printable(text), 116, initial_indent=lead, subsequent_indent="  ", break_on_hyphens=False)


def print_text(text: str) -> None:
    """Escapes what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
