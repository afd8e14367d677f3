"""LaTeX in which users' text stays text."""

import re
import unicodedata
from collections.abc import Sequence

PREAMBLE = r"% Each report writes this anew. For \input in a document that has \usepackage{booktabs,tabularx}."
_GAP = 4 / 72  # inches between columns
_COMMANDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",  # these two would be taken for arguments of the line break before them
    "*": "{*}",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "\u2212": "$-$",
} | {sign: "\\" + sign for sign in "&%$#_{}"}
_COMMANDS |= {  # pdfLaTeX has Greek in formulas only, and no commands for letters that look Latin
    letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_COMMANDS |= {letter: _COMMANDS[letter.lower()].title() for letter in "ΓΔΘΛΞΠΣΦΨΩ"}


def escape(value: object) -> str:
    text = unicodedata.normalize("NFC", " ".join(str(value).split()))
    text = "".join(_COMMANDS.get(sign, sign) for sign in text if sign.isprintable())
    return re.sub("-(?=-)", "-{}", text)  # two would make a dash


def beyond_pdflatex(text: str) -> str:
    """The characters of `text` that may need XeLaTeX or LuaLaTeX, and a font that has them."""
    return "".join(dict.fromkeys(re.findall("[^\0-\u017f\u2013\u2014\u2018\u2019\u201c\u201d\u2026]", text)))


def _name(text: str) -> str:
    """With places to break its long words, since a name such as learning_rate=0.001 has no spaces."""

    def pieces(word: str) -> list[str]:
        return re.findall(r"[^_=/]{1,12}(?:[_=/]|$)|[^_=/]{8}|[_=/]", word) if len(word) > 13 else [word]

    words = unicodedata.normalize("NFC", text).split()
    return " ".join(r"\allowbreak{}".join(map(escape, pieces(word))) for word in words)


def _number(text: str, stacked: bool) -> str:
    text = escape(text).replace("-", "$-$")
    return text.replace(" (", r"\par(") if stacked else text


def tables(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], width: float) -> list[str]:
    """One table, or as many as it takes to fit `width` inches and a page.

    The header and the first column are names, and the rest are numbers.
    """
    names, *columns = zip(header, *rows, strict=True)
    room = width - min(1.0, _inches(max(names, key=len)))

    def needs(column: Sequence[str], stacked: bool) -> float:
        lines = [line for cell in column[1:] for line in (cell.replace(" (", "\n(") if stacked else cell).split("\n")]
        return max(min(_inches(column[0]), 0.9), *map(_inches, lines))

    def parts(stacked: bool) -> list[list[tuple[int, float]]]:
        found: list[list[tuple[int, float]]] = [[]]
        for number, column in enumerate(columns, 1):
            if found[-1] and sum(inches + _GAP for _, inches in found[-1]) + needs(column, stacked) + _GAP > room:
                found.append([])
            found[-1].append((number, needs(column, stacked)))
        return found

    stacked = len(parts(True)) < len(parts(False))  # what is in brackets goes under its number
    most_rows = 20 if stacked else 40
    found: list[str] = []
    for part in parts(stacked):
        for first in range(0, len(rows), most_rows):
            head = [_name(header[0]), *(_name(header[number]) for number, _ in part)]
            body = [
                [_name(row[0]), *(_number(row[number], stacked) for number, _ in part)]
                for row in rows[first : first + most_rows]
            ]
            title = f"{re.split(r'[.:] ', caption)[0]}, continued." if found else caption
            found.append(_table(title, [inches for _, inches in part], head, body))
    return found


def _inches(text: str) -> float:
    """About its width in the tables' type."""
    return len(text) * 0.058 + 0.08


def _table(caption: str, widths: list[float], head: list[str], body: list[list[str]]) -> str:
    columns = [r">{\raggedright\arraybackslash}X", *(rf">{{\centering\arraybackslash}}p{{{w:.2f}in}}" for w in widths)]
    first, *rest = (" & ".join(cells) + r" \\" for cells in (head, *body))
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            rf"\caption{{{escape(caption)}}}\smallskip",
            r"\centering\footnotesize\setlength{\tabcolsep}{2pt}",
            rf"\begin{{tabularx}}{{\linewidth}}{{@{{}}{''.join(columns)}@{{}}}}",
            *(r"\toprule", first, r"\midrule", *rest, r"\bottomrule"),
            r"\end{tabularx}",
            r"\end{table}",
        ]
    )
