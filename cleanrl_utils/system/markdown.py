"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence


def escape(value: object) -> str:
    text = " ".join(str(value).splitlines())
    # Underscores inside a word are not emphasis. Entities work in every renderer, TensorBoard's too.
    return re.sub(
        r"((?<=[^\W_])_+(?=[^\W_]))|[\\`*\[\]<>|&#~$_]", lambda match: match[1] or f"&#{ord(match[0])};", text
    )


def verbatim(text: str) -> str:
    """For a path or a command, which must be the same when copied from the file as from the rendered page."""
    text = " ".join(text.splitlines())
    ticks = "`" * max([1, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return text if escape(text) == text else f"{ticks} {text} {ticks}"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(map(escape, header)), ["---"] * len(header), *(list(map(escape, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_block(code: str, language: str = "sh") -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
