"""What made a run, beside its flags: its code, its arithmetic, its emulator, its first model and any extension."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from cleanrl_utils.envs import suites
from cleanrl_utils.report._runs import Result
from cleanrl_utils.storage import layout, script_code

OF_THE_AGENT = (
    "code",
    "imported code",
    "bf16",
    "extended_from",
    "pretraining",
    "onefile-rl",
)  # and not of the environment
_EMULATORS = {suites.ATARI.name: ("ale-py", "envpool"), suites.PROCGEN.name: ("envpool",)}


def of(run: Result) -> dict[str, str]:
    """A value such as `a+b` means that the run began with one and was resumed with the other."""
    end = run.summary["global_step"] if run.finished else math.inf
    every_start = layout.starts(dict(run.config))  # one at the last step trained nothing, but it evaluated
    starts = [start for start in every_start if start["step"] < end]
    found = _code(run) if run.script.is_file() else {"code": "unknown"}
    for kind, key in {"script": "imported code", "environment": f"{run.game} code"}.items():
        if digests := [f"#{start['elsewhere'][kind]}" for start in every_start if kind in start.get("elsewhere", {})]:
            found[key] = _history(digests)
    found["bf16"] = _history("bf16" in (start["device"] or str(run.flags.get("precision"))) for start in starts)
    for library in (*_EMULATORS.get(run.suite.name, ()), "onefile-rl"):
        found[library] = _history(start["versions"].get(library, "unknown") for start in every_start)
    other_totals = (start["total"] for start in starts if start["total"] != run.flags["total_timesteps"])
    found["extended_from"] = _history(other_totals) or "None"  # its schedules followed those totals for a while
    if model := run.flags.get("load_model"):
        snapshot = f"@{Path(model).stem}" if Path(model).parent.name == layout.SNAPSHOTS else ""
        found["pretraining"] = run.config.get("origin") or f"unknown{snapshot}"  # earlier releases kept only the path
    return found


def _history(values: Iterable[object]) -> str:
    return "+".join(map(str, dict.fromkeys(values)))


def _code(run: Result) -> dict[str, str]:
    """The environment's module has a key of its own, so that it counts only among runs of that environment."""
    scripts, environments = [], []
    for step in script_code.stages(run.script, run.flags["env_id"]):
        script, everything = (
            script_code.collect(run.script, env_id, step=step) for env_id in ("", run.flags["env_id"])
        )
        scripts.append(f"#{script_code.digest(*script.values())}")
        if modules := [source for name, source in everything.items() if name not in script]:
            environments.append(f"#{script_code.digest(*modules)}")
    return {"code": _history(scripts)} | ({f"{run.game} code": _history(environments)} if environments else {})


def differences(runs: Sequence[Result]) -> list[str]:
    """The keys in which some of the runs differ."""
    keys = dict.fromkeys(key for run in runs for key in run.provenance)
    return [key for key in keys if len({run.provenance[key] for run in runs if key in run.provenance}) > 1]
