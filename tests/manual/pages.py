"""The manual's pages, and their code blocks and tables."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")))}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    words: str
    """What follows its opening fence. docs/project/contributing.md says what each means."""
    text: str

    def __str__(self):
        return f"{self.page}-{self.line}"

    @property
    def file(self):
        return self.words.partition(" file=")[2]


def blocks_in(page, text):
    """Also those that are indented, quoted or fenced with tildes."""
    found = (it for it in MarkdownIt().parse(text) if it.type in ("fence", "code_block"))
    return [Block(page, it.map[0] + 1, it.info.strip(), it.content) for it in found]


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def rows_of(page):
    """Of each table, without its head, as lists of cells."""
    bodies = re.findall(r"^\|[-|]+\|\n((?:\|.*\n)+)", text_of(page), re.MULTILINE)
    return [re.split(r"(?<!\\)\|", row)[1:-1] for body in bodies for row in body.splitlines()]


def spans(text):
    return re.findall(r"`([^`\n]+)`", text)


BLOCKS = [block for page in PAGES for block in blocks_in(page, text_of(page))]
