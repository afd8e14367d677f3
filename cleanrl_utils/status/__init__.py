"""Print a line for each run: its state, step, recent return, speed and time left. Nothing is changed."""

import sys
from collections import Counter
from collections.abc import Sequence

from cleanrl_utils.status import _progress, _states
from cleanrl_utils.storage import _layout, _sweeps
from cleanrl_utils.system import _commands

_HEADER = ["run", "state", "step", "of", "return", "steps/s", "left", ""]


def _duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def _cells(place: _sweeps.Place, judge: _states.Judge) -> list[str]:
    state, note, numbers = "failed", "", ["-"] * 5
    try:
        state, note = judge.state(place)
        if (place.path / _layout.CONFIG).exists():
            progress = _progress.read(place.path)
            left = None if state == "finished" else progress.seconds_left
            numbers = [
                f"{progress.step:,}",
                f"{progress.total:,}",
                "-" if progress.recent_return is None else f"{progress.recent_return:.2f}",
                "-" if progress.speed is None else f"{progress.speed:,.0f}",
                "-" if left is None else _duration(left),
            ]
    except (OSError, ValueError, TypeError) as error:
        note = f"{note}; {error}".removeprefix("; ")
    return [str(place.path), state, *numbers, note]


def main(argv: Sequence[str] | None = None) -> None:
    parser = _commands.Parser(prog="python -m cleanrl_utils.status", description=__doc__)
    parser.add_argument("folders", nargs="+", type=_commands.path, help="run folders, or folders that hold them")
    places, faults = _sweeps.survey(parser.parse(argv).folders)
    for fault in faults:
        print(f"warning: {fault}", file=sys.stderr)
    judge = _states.Judge()
    rows = [_cells(place, judge) for place in places]
    table = [
        ["".join(sign if sign.isprintable() else " " for sign in cell) for cell in row] for row in (_HEADER, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (format(cell, f"{side}{width}") for cell, side, width in zip(row, "<<>>>>><", widths, strict=True))
        print("  ".join(cells).rstrip())
    counts = Counter(row[1] for row in rows)
    print(", ".join(f"{counts[state]} {state}" for state in _states.STATES if counts[state]))
