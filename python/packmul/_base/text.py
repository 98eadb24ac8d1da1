"""Text for people. What comes from models, files and users must not act on the terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence

# Control codes but for tab and newline, line separators, marks and overrides of text direction,
# and undecodable bytes.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """The text with its control codes spelled out, as in a Python string."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def printable_name(text: str) -> str:
    """As `printable`, with tabs and newlines spelled out too, so that it stays in its column."""
    return printable(text).replace("\t", "\\t").replace("\n", "\\n")


def size_text(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def first_few(texts: Sequence[str], most: int = 4) -> str:
    """With a count of the rest."""
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


def cause_of(error: BaseException) -> str:
    """Another library's error, for the end of one of ours."""
    return one_line(str(error)) or type(error).__name__


def table_lines(rows: Sequence[Sequence[str]], aligns: str, widest: int = 80) -> Iterator[str]:
    """`aligns` has a < or > for each column. A cell beyond `widest` shifts only its own row."""
    widths = [min(widest, max(map(len, column))) for column in zip(*rows, strict=True)]
    return (table_line(row, widths, aligns) for row in rows)


def table_line(cells: Sequence[str], widths: Iterable[int], aligns: str, gap: str = "  ") -> str:
    """For rows that are shown as they come. Columns beyond `aligns` are aligned to the right."""
    places = zip(cells, aligns.ljust(len(cells), ">"), widths, strict=False)
    return gap.join(f"{cell:{align}{width}}" for cell, align, width in places).rstrip()
