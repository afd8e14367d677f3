"""Which runs are samples of one experiment."""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from cleanrl_utils import cli
from cleanrl_utils.errors import require
from cleanrl_utils.report import _labels
from cleanrl_utils.report._options import Options
from cleanrl_utils.report._runs import EVALUATION_FLAG, Experiment, Result
from cleanrl_utils.storage import _layout
from cleanrl_utils.system import files

K = TypeVar("K")
_SPEED_FLAGS = ("precision", "compile", "cuda_graphs", "cuda")  # they change no learning, yet people compare them


def _split(runs: Iterable[Result], key: Callable[[Result], K]) -> dict[K, list[Result]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def group(runs: list[Result], options: Options) -> list[Experiment]:
    """Named, and in order. A seed that was run twice is still there twice."""
    given = {old: cli._path(old).resolve() for old, _ in options.names}
    folders = {given[old]: new for old, new in options.names if given[old].is_dir()}
    scripts: dict[str | None, str] = {}
    used = set()

    def family(run: Result) -> _labels.Family:
        """The innermost named folder gives the name. A script that was only renamed is still that script."""
        path, script = run.path.resolve(), run.version.script
        folder = next(filter(folders.__contains__, (path, *path.parents)), None)
        used.add(folder)
        script = scripts.setdefault(run.version.digest, script) if run.version.digest else script
        return _labels.Family(folders[folder] if folder else str(run.flags["exp_name"]), script, run.algorithm)

    places = {run.path: place for place, run in enumerate(runs)}
    groups = [
        (key, method, members)
        for key, relatives in _split(runs, family).items()
        for method, members in _by_method(relatives, options)
    ]
    groups.sort(key=lambda found: min(places[run.path] for run in found[2]))
    labels = _labels.tell_apart([(key, method) for key, method, _ in groups])
    experiments = [_experiment(*label, members) for label, (_, _, members) in zip(labels, groups, strict=True)]
    _labels.rename(experiments, {old: new for old, new in options.names if given[old] not in used})
    return _labels.ordered(experiments, options.order)


def _by_method(runs: list[Result], options: Options) -> list[tuple[dict[str, Any], list[Result]]]:
    """Split the runs of one name and script by their learning flags, and by all that a grid varied."""
    free = {name for run in runs for name in run.free_flags}
    apart = {"exp_name", *(name for run in runs for name in run.variant)}
    apart |= {EVALUATION_FLAG} if options.score != "training" else set()
    defaults: dict[str, Any] = {}
    for run in sorted(runs, key=lambda run: (run.path / _layout.CONFIG).stat().st_mtime):
        defaults = {name: value for name, value in run.version.defaults.items() if name in run.flags} | defaults
    names = {name for run in runs for name in run.method} - free | apart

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
        (method(part[0]) | ({"load_model": origin} if origin else {}), part)
        for members in _split(runs, key).values()
        for origin, part in _by_origin(members).items()
    ]


def _origin(run: Result, by_game: bool, by: str) -> str:
    """The path of the model that a run started from, with a stand-in for its own game, and for its seed or numbers.

    A snapshot's step stays, since it says how long that model had trained.
    """
    path, seed = str(run.flags.get("load_model") or ""), rf"(?<!\d){run.flags['seed']}(?!\d)"
    spellings = (run.flags["env_id"], files.safe_name(run.flags["env_id"]), Path(run.flags["env_id"]).name, run.game)
    path = re.sub("|".join(map(re.escape, spellings)), "GAME", path, flags=re.IGNORECASE) if by_game else path
    patterns = {"seed": f"{seed}(?!.*{seed})", "numbers": rf"(?<!{_layout.SNAPSHOTS}/)(?<!\d)\d+"}
    return re.sub(patterns[by], "N", path) if by else path


def _origins(runs: list[Result]) -> dict[str, list[Result]]:
    """The fewest patterns of path in which no seed of a game has two models; of equals, the most literal."""
    ways = itertools.product(("", "seed", "numbers"), (False, True))
    splits = [_split(runs, functools.partial(_origin, by_game=by_game, by=by)) for by, by_game in ways]
    return min((split for split in splits if all(map(_has_one_model_each, split.values()))), key=len)


def _has_one_model_each(runs: list[Result]) -> bool:
    slots = _split(runs, lambda run: (run.game, run.flags["seed"])).values()
    return all(len({run.flags.get("load_model") for run in slot}) == 1 for slot in slots)


def _by_origin(runs: list[Result]) -> dict[str, list[Result]]:
    """Each seed may fine-tune its own model. Where one seed started from two, there are two experiments."""
    return {"": runs} if _has_one_model_each(runs) else _origins(runs)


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
    return Experiment(name, dict(_split(finished, lambda run: run.game)), unfinished, settings)


def settle(experiment: Experiment, readable: set[Path], problems: list[str]) -> None:
    """Keep the `readable` runs. A seed that was run twice is not two samples: the later run counts."""
    latest: dict[tuple[str, int], Result] = {}
    runs = [run for run in experiment.runs if run.path in readable]
    for run in sorted(runs, key=lambda run: (run.path / _layout.SUMMARY).stat().st_mtime, reverse=True):
        kept = latest.setdefault((run.game, run.flags["seed"]), run)
        if kept is not run:
            others = ["code"] * (run.version.digest != kept.version.digest)
            others += [cli.flag(name) for name in _SPEED_FLAGS if run.flags.get(name) != kept.flags.get(name)]
            line = f"{run.path} has the same learning flags and seed as the later {kept.path}"
            remedy = f"which has other {' and '.join(others)}; compare them with --name FOLDER NAME"
            problems.append(f"Warning: left out: {line}, {remedy}" if others else f"Left out: {line}")
    experiment.games = dict(_split((latest[slot] for slot in sorted(latest)), lambda run: run.game))

    unfinished, experiment.unfinished = [run for run in experiment.unfinished if run.path in readable], []
    for run in unfinished:
        budget = {"total_timesteps": None}  # it may be a finished run that is being extended
        if run.protocol | budget == (runs or unfinished)[0].protocol | budget:
            experiment.unfinished.append(run)
        else:
            problems.append(f"Not drawn: {run.path} has another protocol than the rest of {experiment.name}")


def warnings(experiment: Experiment) -> list[str]:
    """What differs between runs that are pooled, other than their seeds and games."""
    lines, runs = [], experiment.runs

    def compare(what: str, key: Callable[[Result], object], example: Callable[[Result], str]) -> None:
        kinds = _split((run for run in runs if key(run)), key).values()
        if len(kinds) > 1:
            listed = "; ".join(example(kind[0]) + f" and {len(kind) - 1} more" * (len(kind) > 1) for kind in kinds)
            lines.append(f"Warning: {experiment.name} pools runs of different {what}: {listed}")

    compare("code", lambda run: run.version.digest, lambda run: str(run.path / run.version.script))
    compare(
        "releases", lambda run: run.version.libraries, lambda run: f"{', '.join(run.version.libraries)} in {run.path}"
    )
    origins = {run.path: origin for origin, members in _origins(runs).items() for run in members}
    compare("starting models", lambda run: origins[run.path], lambda run: run.flags["load_model"])
    for run in runs:
        if run.version.edits:
            edits = ", ".join(run.version.edits)
            lines.append(f"Warning: {run.path} was resumed with other code; it began with {edits}")
    return lines
