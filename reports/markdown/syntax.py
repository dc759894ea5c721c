"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence


def text(value: object) -> str:
    """Escape a user's text so that it stays text, in a paragraph or in a table."""
    flat = " ".join(str(value).split())
    flat = flat.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#!@]|(?<=:)/(?=/)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?!\d))", r"\\\1", flat)


def prose(value: str) -> str:
    """Escape as `text` does, but keep a name or a call in backticks as code."""
    parts = re.split(r'`([\w.][\w.()=,*/+ "-]*)`', value)
    # The padding keeps the spaces beside a name, and keeps what follows a name from counting as the start of a line.
    pieces = [text(f"{parts[0]}x")[:-1]]
    for name, following in zip(parts[1::2], parts[2::2], strict=True):
        pieces += [f"`{name}`", text(f"x{following}x")[1:-1]]
    return "".join(pieces)


def fenced(code: str, language: str = "") -> str:
    """Return a code block whose fence is longer than any run of backticks in the code."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of cells that are already escaped."""
    return "\n".join("| " + " | ".join(row) + " |" for row in [heads, ["---"] * len(heads), *rows])


def folded(summary: str, body: str, is_open: bool = False) -> str:
    """Return a block that opens under its summary."""
    plain = summary.replace("&", "&amp;").replace("<", "&lt;").replace("\n", " ")
    tag = "<details open>" if is_open else "<details>"
    return f"{tag}<summary>{plain}</summary>\n\n{body}\n\n</details>"


def glossary(terms: Mapping[str, str]) -> str:
    """Return a line in small print that explains some terms."""
    return "<sub>" + " ".join(f"<b>{text(term)}</b>: {text(meaning)}." for term, meaning in terms.items()) + "</sub>"
