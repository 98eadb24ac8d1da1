"""Reads the manual's Markdown: its examples, links and headings."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^( *)```(\S*)\n(.*?)^\1```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    language: str
    line: int
    text: str


def blocks(page: Path) -> Iterator[Block]:
    text = page.read_text("utf-8")
    for fence in _FENCE.finditer(text):
        indent, language, body = fence.groups()
        line = text.count("\n", 0, fence.start(3)) + 1
        yield Block(language, line, re.sub(f"^{indent}", "", body, flags=re.M))


def compiled(page: Path, block: Block):
    """With the page's own line numbers, so that a traceback shows the example."""
    return compile("\n" * (block.line - 1) + block.text, str(page), "exec")


def commands(block: Block) -> list[list[str]]:
    """The words of each line of a shell block, without comments or the brackets of an option."""
    lines = re.sub(r"\[(--[^]]*)\]", r"\1", block.text).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def prose(page: Path) -> str:
    return _FENCE.sub("", page.read_text("utf-8"))


def links(page: Path) -> list[str]:
    """The relative ones."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
