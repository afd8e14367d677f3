"""Short names that say how experiments differ, and the names and order that the user gives."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from cleanrl_utils.errors import require
from cleanrl_utils.report._runs import Experiment

_MOST_FLAGS = 3
_LONGEST_VALUE = 32


class Family(NamedTuple):
    """Runs whose flags can be compared."""

    name: str
    script: str
    algorithm: str


def tell_apart(groups: list[tuple[Family, dict[str, Any]]]) -> list[tuple[str, dict[str, Any]]]:
    """For each family and its flags: a label, and all that differs from the others of its name."""
    found, seen = [], Counter[str]()
    for family, method in groups:
        namesakes = {other for other, _ in groups if other.name == family.name}
        methods = [other for kin, other in groups if kin == family]
        flags = dict.fromkeys(name for other in methods for name in other)
        differing = [name for name in flags if any(_value(other, name) != _value(method, name) for other in methods)]
        shown = differing if len(differing) <= _MOST_FLAGS else _enough(differing, methods)
        words = [family.name, *(f"{name}={_short(_value(method, name))}" for name in shown)]
        words += [f"+{len(differing) - len(shown)} more"] * (shown != differing)
        settings = {name: _value(method, name) for name in differing}
        if len(namesakes) > 1:
            shares_script = sum(other.script == family.script for other in namesakes) > 1
            words.insert(1, f"({family.algorithm if shares_script else family.script})")
            settings = {"script": family.script} | settings
        seen[label := " ".join(words)] += 1
        found.append((label + f" #{seen[label]}" * (seen[label] > 1), settings))
    return found


def _value(method: dict[str, Any], name: str) -> Any:
    return method.get(name, "absent")


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE // 2]}…{text[1 - _LONGEST_VALUE // 2 :]}"


def _enough(flags: list[str], methods: list[dict[str, Any]]) -> list[str]:
    """Few of `flags` that still tell all the methods apart."""

    def kinds(chosen: list[str]) -> int:
        return len({repr([_value(method, name) for name in chosen]) for method in methods})

    chosen: list[str] = []
    while kinds(chosen) < kinds(flags):
        chosen.append(max(flags, key=lambda name: kinds([*chosen, name])))
    return [name for name in flags if name in chosen]


def _require_known(flag: str, names: Sequence[str], experiments: list[Experiment]) -> None:
    known = [experiment.name for experiment in experiments]
    for name in names:
        require(name in known, "\n  ".join([f"{flag}: there is no experiment {name!r}. There are:", *known]))


def rename(experiments: list[Experiment], names: dict[str, str]) -> None:
    _require_known("--name", list(names), experiments)
    for experiment in experiments:
        experiment.name = names.get(experiment.name, experiment.name)
    for name, count in Counter(experiment.name for experiment in experiments).items():
        require(count == 1, f"--name: {count} experiments would be called {name!r}; give each its own name")


def ordered(experiments: list[Experiment], first: Sequence[str]) -> list[Experiment]:
    _require_known("--order", first, experiments)
    return sorted(experiments, key=lambda one: first.index(one.name) if one.name in first else len(first))
