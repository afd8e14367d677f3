"""The serial host time per vector step, beside a release's. It is the ceiling on any GPU, and needs none.

docs/performance.md has the figures, and `host_clock.py` says what is timed.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks import measure, scripts
from cleanrl_utils.system import markdown

RELEASE = "5925741"
SCRIPTS = ["dqn_atari", "ppo_procgen"]  # those that the stand-in device fits


def unpack(commit: str, folder: Path) -> bool:
    archive = subprocess.run(["git", "archive", commit], cwd=scripts.ROOT, capture_output=True)
    if archive.returncode == 0:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, [f for f in files if not f.name.startswith("benchmarks")], filter="data")
    return archive.returncode == 0


def host_times(name: str, source: Path, windows: int, games: str) -> tuple[int, list[float]]:
    """The number of games, and the microseconds per vector step in each window."""
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "times.json")
        path = os.pathsep.join(filter(None, [str(source), str(scripts.ROOT), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "benchmarks.host_clock", name, str(windows), games, str(out)]
        done = subprocess.run(
            command, cwd=temporary, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
        )
        if done.returncode or "without its CUDA graph" in done.stdout:
            raise RuntimeError(f"{name} failed:\n{(done.stdout + done.stderr)[-3000:]}")
        result = json.loads(out.read_text())
    return result["num_envs"], [seconds * 1e6 for seconds in result["seconds"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=SCRIPTS)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender (default: 3)")
    parser.add_argument("--windows", type=int, default=12, help="of 256 vector steps, in a turn (default: 12)")
    parser.add_argument("--against", default=RELEASE, help=f"the commit to compare with (default: {RELEASE})")
    parser.add_argument("--games", choices=["ahead", "live"], default="ahead", help="live: emulate between the steps")
    args = parser.parse_args()
    if min(args.rounds, args.windows) < 1:
        parser.error("--rounds and --windows must be 1 or more")
    rows = []
    with tempfile.TemporaryDirectory() as release:
        if not unpack(args.against, Path(release)):
            print(f"This checkout has no commit {args.against}, so today's code is measured alone.")
        for name in args.scripts:
            sources = {args.against: Path(release)} if Path(release, f"{name}.py").exists() else {}
            sources["today"] = scripts.ROOT
            times: dict[str, list[float]] = {label: [] for label in sources}
            for _ in range(args.rounds):
                for label, source in sources.items():
                    num_envs, turn = host_times(name, source, args.windows, args.games)
                    times[label] += turn
            medians = {label: statistics.median(values) for label, values in times.items()}
            for label, median in medians.items():
                ratio = f"{median / medians[args.against]:.2f}" if label != args.against and len(medians) > 1 else ""
                rows.append(
                    [f"{name}, {label}", measure.spread(times[label]), ratio, f"{num_envs / median * 1e6:,.0f}"]
                )
    header = ["", "Host µs per vector step: median (range)", "Ratio", "Ceiling, steps/s"]
    print(f"{measure.hardware('cpu')}.\n\n{markdown.table(header, rows)}")


if __name__ == "__main__":
    main()
