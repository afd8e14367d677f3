"""The names of a run's files, and its two records: `config.json` and `summary.json`."""

import re
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system import files

FORMAT_VERSION = 1
CONFIG = "config.json"
SUMMARY = "summary.json"
EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
SUFFIX = ".cleanrl_model"
SNAPSHOTS = "snapshots"
BEST = f"{SNAPSHOTS}/best{SUFFIX}"
EVENTS = "events.out.tfevents.*"
REPLAY = "replay.mp4"
CHECKPOINT = "checkpoint"
STATE = "state.pt"
EARLIER = "earlier"
LOCK = ".lock"


def model_name(exp_name: str) -> str:
    return files.safe_name(exp_name) + SUFFIX


def snapshot_name(step: int) -> str:
    return f"{SNAPSHOTS}/{step}{SUFFIX}"


def snapshot_steps(folder: Path) -> list[int]:
    names = (path.stem for path in (folder / SNAPSHOTS).glob(f"*{SUFFIX}"))
    return sorted(int(name) for name in names if re.fullmatch("[1-9][0-9]*", name))


def event_files(folder: Path) -> list[Path]:
    """Those named as TensorBoard's writer names them, which leaves out a user's `.bak`."""
    return sorted(path for path in folder.glob(EVENTS) if re.fullmatch(r".*tfevents\.\d{10}\..+\.\d+", path.name))


def newest_video(folder: Path) -> Path | None:
    return max(folder.glob("*.mp4"), key=lambda path: path.stat().st_mtime, default=None)


def last_start(folder: Path) -> int:
    """The Unix time at which the run last started, or 0. Each start opens an event file."""
    return max((int(path.name.split(".")[3]) for path in event_files(folder)), default=0)


def starts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The step, budget, device and library versions of each start of a run. Earlier releases kept only the last."""
    last = {"step": 0, "total": config["args"]["total_timesteps"], "device": config.get("device", "")}
    return config.get("starts") or [last | {"versions": config.get("versions", {})}]


def script_copy(folder: Path, config: dict[str, Any]) -> Path:
    return folder / Path(config["script"]).name


def require_readable(path: Path, version: int, newest: int) -> None:
    require(
        version <= newest,
        f"{path} has format version {version}, newer than this release's {newest}; upgrade onefile-rl",
    )


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    require(path.is_file(), f"{folder} is not a run folder: it has no {CONFIG}")
    config = files.read_json(path)
    require(
        isinstance(config.get("format_version"), int),
        f"{path} does not describe a run of onefile-rl; choose another folder",
    )
    require_readable(path, config["format_version"], FORMAT_VERSION)
    fields = {"args": dict, "algorithm": str, "script": str, "run_name": str}
    missing = [key for key, kind in fields.items() if not isinstance(config.get(key), kind)]
    missing = missing or [name for name in ("env_id", "exp_name", "total_timesteps") if name not in config["args"]]
    require(not missing, f"{path} is damaged (no {', '.join(missing)}); it was left untouched")
    return config


def read_summary(folder: Path) -> dict[str, Any] | None:
    """The run's result, or None while it is unfinished."""
    path = folder / SUMMARY
    if not path.exists():
        return None
    try:
        summary = files.read_json(path)
        require({"global_step", "wall_time"} <= summary.keys(), f"{path} is incomplete")
    except UsageError as error:
        raise UsageError(f"{error}. Put back a copy, or delete it and --resume to write it anew") from None
    return summary
