"""Which runs are samples of one experiment, and short names that say how experiments differ."""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils import config
from cleanrl_utils.errors import require
from cleanrl_utils.report import _provenance
from cleanrl_utils.report._runs import EVALUATION_FLAG, Experiment, Result
from cleanrl_utils.system import console

_SPEED_FLAGS = ("precision", "compile", "cuda_graphs", "cuda")  # they change no learning, yet people compare them
_MOST_FLAGS = 3
_LONGEST_VALUE = 32


class Family(NamedTuple):
    """Runs whose flags can be compared."""

    name: str
    script: str
    algorithm: str


class _Group(NamedTuple):
    family: Family
    method: dict[str, Any]
    provenance: dict[str, str]  # as far as it differs within the family
    runs: list[Result]


def _split(runs: Iterable[Result], key: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def group(runs: list[Result], options: argparse.Namespace) -> list[Experiment]:
    """Named, and in order. A seed that was run twice is still there twice."""
    names = dict(options.name)
    folders = {console.path(old).resolve(): old for old in names if console.path(old).is_dir()}
    scripts: dict[str | None, str] = {}
    named_by: dict[Path, str | None] = {}  # the folder in --name that holds each run

    def family(run: Result) -> Family:
        """The innermost named folder gives the name. A script that was only renamed is still that script."""
        path = run.path.resolve()
        named_by[run.path] = old = next(filter(None, map(folders.get, (path, *path.parents))), None)
        script = scripts.setdefault(run.code, run.script.name) if run.code else run.script.name
        return Family(names.get(old, str(run.flags["exp_name"])), script, run.algorithm)

    groups = []
    for key, relatives in _split(runs, family).items():
        is_pooled = all(named_by[run.path] for run in relatives)
        for method, members in _by_method(relatives, options.score):
            apart = [] if is_pooled else _provenance.differences(relatives)
            groups += [_Group(key, method, *part) for part in _by_provenance(members, apart)]
    places = [run.path for run in runs]
    groups.sort(key=lambda found: places.index(found.runs[0].path))
    labels = _tell_apart([(one.family, one.provenance | one.method) for one in groups])

    used = set(named_by.values())
    _require_known("--name", names.keys() - used, [label for label, _ in labels])
    titles = [label if label in used else names.get(label, label) for label, _ in labels]
    experiments = []
    for title in dict.fromkeys(titles):
        chosen = [i for i, other in enumerate(titles) if other == title]
        first, *rest = (groups[i] for i in chosen)
        require(
            all(one.method == first.method for one in rest),
            f"--name: {len(chosen)} experiments would be called {title!r}, and their flags differ; name them apart",
        )
        shared = {k: v for k, v in labels[chosen[0]][1].items() if all(labels[i][1].get(k) == v for i in chosen)}
        experiments.append(_experiment(title, shared, [run for i in chosen for run in groups[i].runs]))
    _require_known("--order", options.order, titles)
    order = [*options.order, *(experiment.name for experiment in experiments)]
    return sorted(experiments, key=lambda experiment: order.index(experiment.name))


def _require_known(flag: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        require(name in known, "\n  ".join([f"{flag}: there is no experiment {name!r}. There are:", *known]))


def _by_provenance(runs: list[Result], keys: list[str]) -> list[tuple[dict[str, str], list[Result]]]:
    """A key that does not apply to a run, as with another environment's module, parts it from the others only if
    those differ among themselves.
    """
    splitting = _provenance.differences(runs)
    parts = _split(runs, lambda run: tuple(run.provenance.get(key) for key in keys if key in splitting))
    return [
        ({key: run.provenance[key] for run in part for key in keys if key in run.provenance}, part)
        for part in parts.values()
    ]


def _by_method(runs: list[Result], score: str) -> list[tuple[dict[str, Any], list[Result]]]:
    """Split the runs of one name and script by their learning flags, and by all that a grid varied."""
    names = {name for run in runs for name in run.method} - {name for run in runs for name in run.free_flags}
    names |= {"exp_name", *(name for run in runs for name in run.variant)}
    if score != "training":
        names.add(EVALUATION_FLAG)
    defaults: dict[str, Any] = {}
    for run in sorted(runs, key=lambda run: run.recency):
        defaults = run.config.get("defaults", {}) | defaults

    def method(run: Result) -> dict[str, Any]:
        """A run from before a flag was added had that flag's default."""
        flags = defaults | run.protocol | run.flags
        flags["load_model"] = run.variant.get("load_model") or ("yes" if flags.get("load_model") else None)
        return {name: value for name, value in flags.items() if name in names}

    def key(run: Result) -> str:
        numbers_alike = json.loads(
            json.dumps(method(run)), parse_int=lambda text: float(text) if len(text) < 16 else text
        )
        return json.dumps(numbers_alike, sort_keys=True)

    return [
        (method(part[0]) | origin, part)
        for members in _split(runs, key).values()
        for origin, part in _by_origin(members)
    ]


def _by_origin(runs: list[Result]) -> list[tuple[dict[str, Any], list[Result]]]:
    """Each seed may fine-tune its own model. Where one seed started from two, each folder of runs is an experiment;
    and if that does not part them, each model.
    """

    def has_one_model_each(runs: list[Result]) -> bool:
        starts = {(run.game, run.flags["seed"], run.flags.get("load_model")) for run in runs}
        return len(starts) == len({start[:2] for start in starts})

    if has_one_model_each(runs):
        return [({}, runs)]
    parts = _split(runs, lambda run: f"as in {run.path.parent}")
    if not all(map(has_one_model_each, parts.values())):
        parts = _split(runs, lambda run: run.flags["load_model"])
    return [({"load_model": origin}, part) for origin, part in parts.items()]


def _tell_apart(groups: list[tuple[Family, dict[str, Any]]]) -> list[tuple[str, dict[str, Any]]]:
    """For each family and its settings: a label, and all that differs from the others of its name."""
    found, seen = [], Counter[str]()
    for family, method in groups:
        namesakes = {other for other, _ in groups if other.name == family.name}
        methods = [other for kin, other in groups if kin == family]
        flags = {name: method.get(name, "absent") for other in methods for name in other}
        settings = {
            name: value for name, value in flags.items() if any(one.get(name, "absent") != value for one in methods)
        }
        if "precision" in settings:  # a grid's own flag says it already
            settings.pop("bf16", None)
        shown = list(settings) if len(settings) <= _MOST_FLAGS else _enough(list(settings), methods)
        words = [family.name, *(f"{name}={_short(settings[name])}" for name in shown)]
        if len(shown) < len(settings):
            words.append(f"+{len(settings) - len(shown)} more")
        if len(namesakes) > 1:
            shares_script = sum(other.script == family.script for other in namesakes) > 1
            words.insert(1, f"({family.algorithm if shares_script else family.script})")
            settings = {"script": family.script} | settings
        seen[label := " ".join(words)] += 1
        found.append((f"{label} #{seen[label]}" if seen[label] > 1 else label, settings))
    return found


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE // 2]}…{text[1 - _LONGEST_VALUE // 2 :]}"


def _enough(flags: Sequence[str], methods: list[dict[str, Any]]) -> list[str]:
    """Few of `flags` that still tell all the methods apart."""

    def kinds(chosen: Sequence[str]) -> int:
        return len({repr([method.get(name, "absent") for name in chosen]) for method in methods})

    chosen: list[str] = []
    while kinds(chosen) < kinds(flags):
        chosen.append(max(flags, key=lambda name: kinds([*chosen, name])))
    return [name for name in flags if name in chosen]


def _experiment(name: str, settings: dict[str, Any], runs: list[Result]) -> Experiment:
    finished = sorted((run for run in runs if run.finished), key=lambda run: (run.game, run.flags["seed"]))
    for run in finished:
        first = finished[0]
        for flag, value in run.protocol.items():
            require(
                value == first.protocol.get(flag),
                f"cannot pool different protocols: {flag} is {first.protocol.get(flag)} in {first.path} and {value} "
                f"in {run.path}.\nReport on them separately, or tell them apart with --name FOLDER NAME.",
            )
    unfinished = [run for run in runs if not run.finished]
    return Experiment(name, _split(finished, lambda run: run.game), unfinished, settings)


def settle(experiment: Experiment, readable: set[Path], problems: list[str]) -> None:
    """Keep the `readable` runs. A seed that was run twice is not two samples: the later run counts."""
    latest: dict[tuple[str, int], Result] = {}
    runs = [run for run in experiment.runs if run.path in readable]
    for run in sorted(runs, key=lambda run: run.recency, reverse=True):
        kept = latest.setdefault((run.game, run.flags["seed"]), run)
        if kept is not run:
            others = [config.flag(name) for name in _SPEED_FLAGS if run.flags.get(name) != kept.flags.get(name)]
            others += _provenance.differences([run, kept])
            line = f"Left out: {run.path} has the same learning flags and seed as the later {kept.path}"
            remedy = f", which has other {' and '.join(others)}; to compare them, give each folder its own --name"
            problems.append(line + remedy if others else line)
    experiment.mixed, experiment.repeats = _provenance.differences(runs), len(runs) - len(latest)
    experiment.games = _split((latest[slot] for slot in sorted(latest)), lambda run: run.game)

    unfinished, experiment.unfinished = [run for run in experiment.unfinished if run.path in readable], []
    for run in unfinished:
        budget = {"total_timesteps": None}  # it may be a finished run that is being extended
        if run.protocol | budget == (runs or unfinished)[0].protocol | budget:
            experiment.unfinished.append(run)
        else:
            problems.append(f"Not drawn: {run.path} has another protocol than the rest of {experiment.name}")
