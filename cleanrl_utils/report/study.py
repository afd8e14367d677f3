"""Reads run folders into one table of runs and one of curves, and pools the runs into experiments.

A row of `runs` has what `read_run` returns, and the `experiment` that `pool` adds. Four columns hold dictionaries:

    args        every flag
    protocol    the flags that make scores comparable; an experiment may not mix these
    provenance  what made the run beside its flags, such as its code; only `--name` pools runs that differ in it
    method      the flags that make it one experiment and not another

`curves` has the columns `run_dir`, `curve`, `x` and `value`. A curve is "training" (returns by step), "time" (returns
by seconds), "evaluation", "held_out" or "metric {tag}".
"""

import argparse
import difflib
import math
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from cleanrl_utils import config, scores
from cleanrl_utils.envs import atari, ids
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.report import baselines
from cleanrl_utils.storage import csv_logs, event_logs, layout, migrations, script_code, sweeps
from cleanrl_utils.system import console

PROTOCOL_FLAGS = ("distribution_mode", "num_levels", *atari.STANDARD.rules)
EMULATORS = {ids.ATARI: ["ale-py", "envpool"], ids.PROCGEN: ["envpool"]}
EVALUATION_FLAGS = ("eval_epsilon", "eval_deterministic")  # which change what an evaluation measures
MOST_POINTS = 100  # in the curve of a tag
MOST_FLAGS = 3  # in a label
Row = dict[str, Any]


def load(options: argparse.Namespace, notes: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs and their curves. `notes` gains a line for each run that is missing, unfinished or damaged."""
    reference = read_reference_scores(options.reference_scores) if options.reference_scores else {}
    places, faults = sweeps.survey(options.folders)
    notes += [f"Unreadable: {fault}" for fault in faults]
    rows, curves = [], {}
    for place in tqdm(places, "Reading", delay=0.5, disable=None):
        folder = place.path
        try:
            summary = layout.read_summary(folder)
            if not summary and not (folder / layout.EPISODES).exists():
                notes.append(f"Missing: {folder}")
                continue
            if not summary:
                hint = f"; its earlier results are in {folder / layout.EARLIER}"
                notes.append(f"Unfinished: {folder}{hint if (folder / layout.EARLIER).exists() else ''}")
            if summary or options.unfinished:
                episodes = read_episodes(folder, summary)
                run = read_run(place, summary, episodes, reference, options.last_steps)
                curves[run["run_dir"]] = read_curves(run, episodes, options, notes)
                rows.append(run)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:  # one run must not cost the rest
            notes.append(f"Unreadable: {folder} ({error})")
    if not rows:
        return pd.DataFrame(), pd.DataFrame()
    runs = pd.DataFrame(rows).astype(dict.fromkeys(["training", "evaluation", "held_out"], float))
    notes += misspelt(reference, runs.game[runs.minimum.isna()].unique(), runs.game)
    runs["gap"] = runs.evaluation - runs.held_out
    runs["normalized"] = (runs[options.score] - runs.minimum) / (runs.maximum - runs.minimum)
    return pool(runs, options), pd.concat(curves, names=["run_dir", "curve", "x"]).reset_index(name="value")


def differences(rows: Iterable[Row]) -> list[str]:
    """The keys whose values differ among those of the `rows` that have them."""
    counts = pd.DataFrame(list(rows)).nunique()
    return list(counts.index[counts > 1])


# Reading one run


def read_reference_scores(path: Path) -> dict[str, tuple[float, float]]:
    reference: dict[str, tuple[float, float]] = {}
    for name, low, high in csv_logs.read(path, {"game": object, "low": float, "high": float}).tolist():
        require(-math.inf < low < high < math.inf, f"{path}: {name} needs a finite low below its high")
        game = ids.identify(name.strip())[1]
        require(reference.setdefault(game, (low, high)) == (low, high), f"{path} has {name} twice")
    return reference


def misspelt(reference: Iterable[str], lacking: Iterable[str], games: pd.Series) -> list[str]:
    """Notes on the unused rows of `--reference-scores` that look like the id of an environment without one."""
    used = {*games, *games.str.rpartition(":")[2]}
    unused = {name.lower(): name for name in reference if name not in used}
    return [
        f"Not matched: --reference-scores has {unused[close]}; did you mean {game}?"
        for game in lacking
        for close in difflib.get_close_matches(game.rpartition(":")[2].lower(), unused, n=1, cutoff=0.8)
    ]


def read_episodes(folder: Path, summary: Row | None) -> np.ndarray:
    path = folder / layout.EPISODES
    episodes = csv_logs.read(path)
    for name in ("return", "wall_time"):
        require(np.isfinite(episodes[name]).all(), f"{path} has a {name} that is not finite")
    if summary:
        require(not path.read_bytes().endswith(b"\0"), f"{path} ends in NUL bytes, as after a power cut")
        count = summary.get("logged_episodes")
        if count is None:  # the first releases kept no count
            count = len(read_tag(folder, "charts/episodic_return")) or len(episodes)
        require(count == len(episodes), f"{path} has {len(episodes)} episodes where the run logged {count}")
    return episodes


def read_run(
    place: sweeps.Place, summary: Row | None, episodes: np.ndarray, reference: Row, last_steps: float | None
) -> Row:
    saved = layout.read_config(place.path)
    suite, game = ids.identify(saved["args"]["env_id"])
    args = dict(atari.STANDARD.rules) if suite is ids.ATARI else {}  # older runs had no such flags
    args |= migrations.training_flags(saved["algorithm"], saved["args"])
    protocol = {name: args[name] for name in PROTOCOL_FLAGS if name in args} | ids.rules(args["env_id"])
    # The games of a benchmark share one budget. Any other environment may have its own.
    protocol[f"{game} total_timesteps" if suite is ids.OTHER else "total_timesteps"] = args["total_timesteps"]
    published = scores.bounds(args["env_id"], args.get("distribution_mode", ""))
    minimum, maximum = published or reference.get(game) or reference.get(game.rpartition(":")[2], (np.nan, np.nan))

    result = summary or {name: episodes[name].max(initial=0) for name in ("global_step", "wall_time")}
    steps, evaluation = int(result["global_step"]), result.get("evaluation") or {}
    numbers = {
        "wall_time": float(result["wall_time"]),
        "evaluation": evaluation.get("mean_return"),
        "held_out": (evaluation.get("held_out") or {}).get("mean_return"),
    }
    for name, value in numbers.items():
        require(value is None or math.isfinite(value), f"{place.path / layout.SUMMARY} has {value} as its {name}")

    def mean_return(window: float) -> float:
        late = episodes["return"][episodes["global_step"] > steps - window]
        return late.mean() if summary and len(late) else np.nan

    made_by = provenance(place.path, saved, steps if summary else math.inf)
    return numbers | {
        "run_dir": str(place.path),
        "finished": bool(summary),
        # From the run's own records, since copying a folder changes the times of its files.
        "recency": (result.get("finished_at") or layout.last_start(place.path), saved["run_name"]),
        "exp_name": str(args["exp_name"]),
        "script": saved["script"],
        "code": made_by["code"],
        "suite": suite.name,
        "game": game,
        "seed": int(args["seed"]),
        "steps": steps,
        "training": mean_return(last_steps or steps / 10),
        "training_as_published": mean_return(baselines.window(suite.name, steps)),
        "minimum": minimum,
        "maximum": maximum,
        "scale": suite.scale if published else "normalised with the study's own reference scores",
        "eval_epsilon": args.get("eval_epsilon"),
        "eval_deterministic": args.get("eval_deterministic"),
        "model": args.get("load_model") or "",
        "args": args,
        "defaults": saved.get("defaults", {}),
        "free_flags": saved.get("free_flags", []),
        "variant": place.variant,
        "protocol": protocol,
        "provenance": made_by,
    }


def provenance(folder: Path, saved: Row, end: float) -> Row:
    """A value such as `a+b` means that the run began with one and was resumed with the other.

    The environment's module has a key of its own, so that it counts only among the runs of that environment.
    """
    args, script = saved["args"], layout.script_copy(folder, saved)
    suite, game = ids.identify(args["env_id"])
    history = []  # of keys and values
    for step in script_code.stages(script, args["env_id"]) if script.is_file() else ():
        own = script_code.collect(script, step=step)
        history.append(("code", f"#{script_code.digest(*own.values())}"))
        everything = script_code.collect(script, args["env_id"], step=step)
        if modules := [source for name, source in everything.items() if name not in own]:
            history.append((f"{game} code", f"#{script_code.digest(*modules)}"))
    for start in layout.starts(saved):
        for kind, digest in start.get("elsewhere", {}).items():
            history.append(("imported code" if kind == "script" else f"{game} code", f"#{digest}"))
        for library in (*EMULATORS.get(suite, ()), "onefile-rl"):
            history.append((library, start["versions"].get(library, "unknown")))
        if start["step"] < end:  # a start at the last step only evaluated
            history.append(("bf16", str("bf16" in (start["device"] or str(args.get("precision"))))))
            if start["total"] != args["total_timesteps"]:
                history.append(("extended_from", str(start["total"])))
    if model := args.get("load_model"):
        snapshot = f"@{Path(model).stem}" if Path(model).parent.name == layout.SNAPSHOTS else ""
        history.append(("pretraining", saved.get("origin") or f"unknown{snapshot}"))  # older runs kept only the path

    found: dict[str, str] = {}
    for key, value in dict.fromkeys(history):
        found[key] = f"{found[key]}+{value}" if key in found else value
    return {"code": "unknown", "extended_from": "None"} | found


def read_curves(run: Row, episodes: np.ndarray, options: argparse.Namespace, notes: list[str]) -> pd.Series:
    """Values by curve and x. Only these are kept of the episodes, so a study of any size fits in memory."""
    folder = Path(run["run_dir"])
    curves = {
        "training": binned(episodes["global_step"], episodes["return"], run["steps"], options.bins),
        "time": binned(episodes["wall_time"], episodes["return"], run["wall_time"], options.bins),
    }
    logged = {f"metric {tag}": read_tag(folder, tag) for tag in options.metric}
    if options.score != "training":
        logged["evaluation"] = read_evaluations(run, "evaluation", notes)
    if run["args"].get("num_levels") or run["held_out"] is not None:
        logged["held_out"] = read_evaluations(run, "held_out", notes)
    for name, points in logged.items():
        finite = points[np.isfinite(points)]
        if len(finite) < len(points):
            notes.append(f"Not drawn: {folder} has values of {name} that are not finite")
        if finite.index.nunique() > MOST_POINTS:
            curves[name] = binned(finite.index.values, finite.values, finite.index.max(), MOST_POINTS)
        else:
            curves[name] = finite.groupby(level=0).mean()
    return pd.concat(curves)


def binned(x: np.ndarray, values: np.ndarray, end: float, bins: int) -> pd.Series:
    """The mean value in each bin from 0 to `end` that has any, indexed by the bin's centre."""
    numbers = (x * bins / (end or 1)).astype(int).clip(0, bins - 1)
    counts = np.bincount(numbers)
    used = np.flatnonzero(counts)
    return pd.Series(np.bincount(numbers, values)[used] / counts[used], (used + 0.5) * end / bins)


def read_tag(folder: Path, tag: str) -> pd.Series:
    """Values by step."""
    points = np.fromiter(event_logs.newest_first(layout.event_files(folder), tag), (float, 2))
    return pd.Series(points[:, 1], points[:, 0])


def read_evaluations(run: Row, score: str, notes: list[str]) -> pd.Series:
    """Mean returns by step. Evaluations from before `evaluations.csv` existed are in TensorBoard's files only."""
    path = Path(run["run_dir"], layout.EVALUATIONS)
    split, tag = ("test", "eval/test_levels_return") if score == "held_out" else ("train", "eval/mean_return")
    points = read_tag(path.parent, tag).to_dict()
    if path.exists():
        try:
            table = csv_logs.read(path, {"global_step": int, "split": object, "return": float})
            table = table[table["split"] == split]
            points |= pd.Series(table["return"]).groupby(table["global_step"]).mean().to_dict()
        except UsageError as error:
            notes.append(f"Not drawn: {error}")
    if run[score] is not None:
        points[run["steps"]] = run[score]
    return pd.Series(points.values(), np.array(list(points), float), float)


# Pooling


def pool(runs: pd.DataFrame, options: argparse.Namespace) -> pd.DataFrame:
    """The runs with their `experiment`, in the report's order. A seed that was run twice is still there twice."""
    names = dict(options.name)
    folders = {console.path(old).resolve(): old for old in names if console.path(old).is_dir()}

    def named_folder(run_dir: str) -> str:
        path = Path(run_dir).resolve()
        return next((folders[parent] for parent in (path, *path.parents) if parent in folders), "")

    # A family is the runs of one name and script, whose flags can be compared. A renamed script is the same script.
    runs["folder"] = runs.run_dir.map(named_folder)
    family = runs.folder.map(names).where(runs.folder != "", runs.exp_name)
    script = runs.script.groupby(runs.code).transform("first").where(runs.code != "unknown", runs.script)
    scope = runs.game.where(runs.folder != "", "")  # under --name, each environment may have its own script
    has_several = script.groupby([family, scope]).transform("nunique").groupby(family).transform("max") > 1
    family = family.mask(has_several, family + " (" + script + ")")
    runs = pd.concat(split_family(name, members, options.score) for name, members in runs.groupby(family)).sort_index()
    number = runs.groupby("label").group.rank("dense").astype(int)  # shortened labels may be equal
    runs["label"] = runs.label.mask(number > 1, runs.label + " #" + number.astype(str))

    renamed = {old: new for old, new in names.items() if old not in runs.folder.values}
    require_known("--name", renamed, runs.label)
    runs["experiment"] = runs.label.replace(renamed)
    require_known("--order", options.order, runs.experiment)
    # An experiment that was named may have settings for each environment. Those on one environment must agree.
    is_named = (runs.folder != "") | runs.label.isin(renamed)
    scope = runs.game.where(is_named.groupby(runs.experiment).transform("any"), "")
    for (name, _), members in runs.groupby(["experiment", scope]):
        flags = ", ".join(differences(members.method))
        require(not flags, f"--name: experiments that differ in {flags} would be called {name!r}; name them apart")
        protocol = ", ".join(differences(members.protocol[members.finished]))
        require(
            not protocol,
            f"cannot pool different protocols: {protocol} differs among the runs of {name}.\n"
            "Give each protocol its own --name FOLDER NAME. Under one name, each environment may have its own.",
        )
    runs["place"] = runs.experiment.map([*options.order, *runs.experiment].index)
    return runs.sort_values(["place", "game", "seed"])


def require_known(flag: str, names: Iterable[str], known: pd.Series) -> None:
    for name in names:
        message = [f"{flag}: there is no experiment {name!r}. There are:", *known.unique()]
        require(name in known.values, "\n  ".join(message))


def split_family(name: str, runs: pd.DataFrame, score: str) -> pd.DataFrame:
    """Adds each run's `method`, the `group` of runs that share it and their provenance, and that group's `label`."""
    flags = method_flags(runs, score)
    method = flags.to_dict("index")
    made_by = pd.DataFrame(list(runs.provenance), runs.index)  # NaN where a key does not apply to a run
    made_by = made_by.sort_index(axis=1).rename(columns=lambda key: f"run's {key}" if key in flags else key)
    if runs.folder.all():  # --name pools a folder whatever its provenance, and each environment's own settings
        made_by[:] = ""
        flags.loc[:, flags.groupby(runs.game).nunique().max() <= 1] = ""
    is_splitting = made_by.groupby(first_equal_row(flags)).transform("nunique") > 1
    group = first_equal_row(made_by.where(is_splitting).join(flags))

    settings = made_by.join(flags).groupby(group).first()
    settings = settings.loc[:, settings.nunique() > 1]
    if "precision" in settings:  # a grid's own flag already says it
        settings = settings.drop(columns="bf16", errors="ignore")
    shown = settings
    if settings.shape[1] > MOST_FLAGS:  # drop each column that is not needed to tell the groups apart
        for column in reversed(settings.columns):
            if shown.shape[1] > 1 and not shown.drop(columns=column).duplicated().any():
                shown = shown.drop(columns=column)
    labels = pd.Series(name, settings.index)
    for column, values in shown.items():
        labels += values.map(lambda value, key=column: f" {key}={short(value)}" if pd.notna(value) else "")
    if hidden := settings.shape[1] - shown.shape[1]:
        labels += f" +{hidden} more"
    return runs.assign(method=method, group=group, label=group.map(labels), settings=group.map(settings.T.to_dict()))


def method_flags(runs: pd.DataFrame, score: str) -> pd.DataFrame:
    """A column for each learning flag of a family, and for each flag that a grid varied."""
    defaults = dict(ChainMap(*runs.sort_values("recency").defaults))  # what a run had before a flag was added
    free = ["env_id", "seed", "total_timesteps", *PROTOCOL_FLAGS, *runs.free_flags.explode()]
    names = [*config.learning_flags(dict(ChainMap(*runs.args)), free), "exp_name", *ChainMap(*runs.variant)]
    if score != "training":
        names += EVALUATION_FLAGS
    rows = []
    for run in runs.itertuples():
        args = defaults | run.args | {"load_model": run.variant.get("load_model", "yes" if run.model else None)}
        rows.append({name: hashable(args.get(name, "absent")) for name in [*names, "load_model"]})
    flags = pd.DataFrame(rows, runs.index, dtype=object)

    # Each seed may fine-tune its own model. If one seed started from two, split by folder, and failing that by model.
    for origin in (runs.run_dir.map(lambda path: f"as in {Path(path).parent}"), runs.model):
        method = first_equal_row(flags)
        has_two = runs.model.groupby([method, runs.game, runs.seed]).transform("nunique") > 1
        flags["load_model"] = flags.load_model.mask(has_two.groupby(method).transform("any"), origin)
    return flags


def first_equal_row(table: pd.DataFrame) -> pd.Series:
    """For each row, the index of the first that has the same values. It serves as the number of their group."""
    return (
        table.index.to_series()
        .groupby(table.astype(object).fillna("").apply(tuple, axis=1), sort=False)
        .transform("first")
    )


def hashable(value: object) -> object:
    """Numbers stay numbers, so that 1 equals 1.0."""
    return value if isinstance(value, int | float) else str(value)


def short(value: object) -> str:
    text = str(float(f"{value:.6g}") if isinstance(value, float) else value)
    return text if len(text) <= 32 else f"{text[:16]}…{text[-15:]}"


def chosen_flags(run: Any) -> Row:
    """Those of a run's method that are not its script's defaults."""
    is_set = {name for name, value in run.args.items() if run.defaults.get(name, value) != value} - {"exp_name"}
    return {name: short(value) for name, value in run.method.items() if name in is_set}


def settings_by_game(runs: pd.DataFrame) -> pd.DataFrame:
    """For one experiment: a row for each environment, and a column for each setting that differs between them."""
    first = runs.drop_duplicates("game")
    rows = [
        {"script": run.script, **run.protocol, "total_timesteps": run.args["total_timesteps"], **run.method}
        for run in first.itertuples()
    ]
    table = pd.DataFrame(rows, first.game, dtype=object).drop(columns="exp_name")
    return table.loc[:, table.nunique() > 1].fillna("").map(short)


def drop_repeats(runs: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """A seed that was run twice is not two samples, so only the later run counts."""
    finished = runs[runs.finished].sort_values("recency")
    latest = finished.groupby(["experiment", "game", "seed"]).run_dir.transform("last")
    repeats = finished.run_dir[finished.run_dir != latest]
    for index, run_dir in repeats.items():
        notes.append(
            f"Left out: {run_dir} has the same learning flags and seed as the later {latest[index]}; "
            "to compare them, give each folder its own --name"
        )
    return runs.drop(repeats.index)
