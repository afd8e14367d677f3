"""`config.json` and `summary.json`."""

from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage._layout import CONFIG, SUMMARY
from cleanrl_utils.system.files import read_json

FORMAT_VERSION = 1


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    require(path.is_file(), f"{folder} is not a run folder: it has no {CONFIG}")
    config = read_json(path)
    version = config.get("format_version")
    require(isinstance(version, int), f"{path} does not describe a run of onefile-rl; choose another folder")
    require(
        config["format_version"] <= FORMAT_VERSION,
        f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}; upgrade onefile-rl",
    )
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
        summary = read_json(path)
        require({"global_step", "wall_time"} <= summary.keys(), f"{path} is incomplete")
    except UsageError as error:
        raise UsageError(f"{error}. Put back a copy, or delete it and --resume to write it anew") from None
    return summary
