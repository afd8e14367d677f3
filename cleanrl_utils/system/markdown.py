"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable


def escape(value: object) -> str:
    text = " ".join(str(value).splitlines())
    # Underscores inside a word are not emphasis. Entities work in every renderer, TensorBoard's too.
    return re.sub(
        r"((?<=[^\W_])_+(?=[^\W_]))|[\\`*\[\]<>|&#~$_]", lambda match: match[1] or f"&#{ord(match[0])};", text
    )


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [[escape(cell) for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def verbatim(text: str) -> str:
    """For a path or a command, which must be the same when copied from the file as from the rendered page."""
    text = " ".join(text.splitlines())
    return text if escape(text) == text else f"{fence(text, '`')} {text} {fence(text, '`')}"


def code_block(code: str, language: str = "sh") -> str:
    ticks = fence(code, "```")
    return f"{ticks}{language}\n{code}\n{ticks}"


def fence(text: str, ticks: str) -> str:
    """`ticks`, lengthened until `text` cannot close it."""
    while ticks in text:
        ticks += "`"
    return ticks
