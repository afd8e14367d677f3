"""The GPU check's results in Markdown, as the manual shows them."""

from collections import Counter
from typing import Any

from benchmarks.gpu_steps import Step
from cleanrl_utils.system import markdown

FAILURES = ("FAILED", "OUT OF TIME")
Result = dict[str, Any]


def outcome(step: Step, result: Result | None) -> str:
    """A speed is held against nothing, so it never passes."""
    if not result:
        return "not run"
    return "measured" if result["result"] == "passed" and step.table == "speed" else result["result"]


def cell(step: Step, result: Result | None, code: str, with_finding: bool) -> str:
    text = outcome(step, result)
    if result and text == "measured":
        text = result["finding"]
    elif result and with_finding:
        text += f": {result['finding']}"
    return f"{text} †" if result and result["code"] != code else text


def tables(steps: list[Step], results: dict[str, Result], code: str) -> str:
    def grid(table: str, corner: str, by_kind: bool = False) -> str:
        cells = {
            (step.kind, step.subject) if by_kind else (step.subject, step.kind): cell(
                step, results.get(step.name), code, with_finding=table == "learning"
            )
            for step in steps
            if step.table == table
        }
        rows, columns = (dict.fromkeys(key[axis] for key in cells) for axis in (0, 1))
        body = [[row, *(cells.get((row, column), "") for column in columns)] for row in rows]
        return markdown.table([corner, *columns], body)

    outcomes = {step: outcome(step, results.get(step.name)) for step in steps}
    parts = [grid("speed", "Steps/s: median (range)"), grid("learning", "Training return"), grid("checks", "", True)]
    explained = [
        [step.name, outcomes[step], results[step.name]["finding"]]
        for step in steps
        if step.name in results
        and step.table != "learning"
        and (outcomes[step] not in ("passed", "measured") or step.table == "findings")
    ]
    if explained:
        parts.append(markdown.table(["Step", "Result", "Finding"], explained))
    parts.append(", ".join(f"{count} {name}" for name, count in Counter(outcomes.values()).items()) + ".")
    if any(result["code"] != code for result in results.values()):
        parts.append("† From an earlier version of the code.")
    return "\n\n".join(parts)
