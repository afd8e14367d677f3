"""Adds finished runs to docs/results/mujoco.csv. A row is never replaced, so that no run is repeated for its score."""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import scripts
from cleanrl_utils import cli, config
from cleanrl_utils.errors import require
from cleanrl_utils.storage import layout

RESULTS = scripts.ROOT / "docs" / "results" / "mujoco.csv"
KEY = ["script", "env_id", "seed", "steps"]


def row_of(folder: Path) -> dict[str, Any]:
    saved, summary = layout.read_config(folder), layout.read_summary(folder) or {}
    flags, commit = saved["args"], saved["git_commit"]
    fixed = config.learning_flags(saved["defaults"], ["env_id", "seed", "total_timesteps"])
    others = [config.flag(name) for name in [*fixed, "eval_deterministic"] if flags[name] != saved["defaults"][name]]
    require(not others, f"{folder} departs from the defaults in {', '.join(others)}")
    require(summary.get("evaluation"), f"{folder} has no evaluation; it needs --save-model")
    require(commit and not commit.endswith("-dirty"), f"{folder} was not trained from a clean commit")
    return {
        "script": saved["script"],
        "env_id": flags["env_id"],
        "seed": flags["seed"],
        "steps": summary["global_step"],
        "training_return": round(summary["training_return"], 1),
        "evaluation_return": round(summary["evaluation"]["mean_return"], 1),
        "minutes": round(summary["wall_time"] / 60, 1),
        "commit": commit[:7],
    }


def record(folders: list[Path], path: Path) -> pd.DataFrame:
    finished = [row_of(summary.parent) for folder in folders for summary in sorted(folder.rglob(layout.SUMMARY))]
    require(finished, "there is no finished run in those folders")
    kept = [pd.read_csv(path, dtype={"commit": str})] if path.exists() else []
    table = pd.concat([*kept, pd.DataFrame(finished)]).drop_duplicates(KEY).sort_values(KEY)
    table.to_csv(path, index=False)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="run folders, or folders that hold them")
    table = record(parser.parse_args().folders, RESULTS)
    print(table.groupby(["script", "env_id"])[["training_return", "evaluation_return"]].agg(["mean", "std", "count"]))


if __name__ == "__main__":
    cli.run(main)
