"""The script that a sweep runs: finding it in the command, freezing its code, and having it check each run's flags."""

import dataclasses
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from cleanrl_utils import SCRIPTS, checks, cli, config
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import layout, models, run_folder, script_code, sweeps
from cleanrl_utils.system import console

LAUNCHER = r"python[\d.]*|torchrun|torch\.distributed\.run"


@dataclasses.dataclass
class Script:
    path: Path  # the user's file
    start: int  # `command[start:end]` names it
    end: int
    copy: Path | None = None  # the sweep's version, once `freeze` has written it

    def is_edited(self, env_id: str) -> bool:
        """Whether the user's files differ from the copy. Until they do, runs use them, since data may lie beside."""
        if not self.copy:
            return False
        try:
            return script_code.collect(self.path, env_id, Path()) != script_code.collect(self.copy, env_id)
        except OSError:  # it has been moved or deleted
            return True

    def freeze(self, sources: script_code.Sources, out: Path) -> None:
        """Each version gets a folder of its own, since queued jobs may need an earlier one."""
        version = script_code.digest(*(sources[name] for name in sorted(sources)))
        self.copy = out.resolve() / sweeps.LOGS / "code" / version / self.path.name
        script_code.write(sources, self.copy.parent)


def find(command: Sequence[str]) -> Script | None:
    """The one Python file that `command` runs, if that can be told."""
    installed = Path(command[0]).name.removesuffix("-gym").replace("-", "_")  # the commands dqn-atari, ppo-gym, ...
    if installed in SCRIPTS.values():
        return _module(installed, 0, 1)
    is_launcher = [re.fullmatch(LAUNCHER, Path(word).name) for word in command]
    for i, word in enumerate(command):
        is_launched = any(is_launcher[:i])
        if is_launched and command[i - 1] == "-m" and not is_launcher[i]:
            return _module(word, i - 1, i + 1)
        if word.endswith(".py") and (is_launched or i == 0 or command[i - 1] == "run"):  # as in `uv run`
            if Path(word).is_file():
                return Script(Path(word).resolve(), i, i + 1)
            # It may be inside a container, or be another file for each {env_id}.
            require(not is_launcher[0] or "{" in word, f"--command: there is no file {word}")
            break
    return None


def _module(name: str, start: int, end: int) -> Script | None:
    """None for a package or a module in one, which could not run from a copy."""
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec and spec.origin and not spec.parent:
        return Script(Path(spec.origin).resolve(), start, end)
    return None


def choose_version(script: Script, env_ids: Collection[str], out: Path, choice: str | None) -> script_code.Sources:
    """The code that the remaining runs train with. `choice` is the value of --code."""
    current: script_code.Sources = {}
    for env_id in env_ids:
        current |= script_code.collect(script.path, env_id, Path())

    # Nothing is frozen until a run has started. A sweep of an earlier release copied less than its runs did.
    manifest, name = sweeps.read_manifest(out), script.path.name
    started = {
        run["env_id"]: out / folder / name
        for folder, run in reversed(manifest["runs"].items())
        if (out / folder / name).is_file()
    }
    frozen: script_code.Sources = {}
    for env_id, run_copy in started.items():
        frozen = script_code.collect(run_copy, env_id) | frozen
        if (sweep_copy := out / manifest["code"].get(name, "")).is_file():
            frozen |= script_code.collect(sweep_copy, env_id)

    edited = [
        file
        for file in current
        if file in frozen and script_code.digest(current[file]) != script_code.digest(frozen[file])
    ]
    require(
        choice or not edited,
        f"{', '.join(edited)} changed after the runs in {out} began. To train the new version, choose another --out.\n"
        "Or finish this sweep: --code kept goes on with its own version, and --code new with the edited one. "
        "Finished runs are not trained again.",
    )
    return current | frozen if choice == "kept" else frozen | current


def check(script: Script, commands: dict[str, list[str]], variables: dict[str, str], on_slurm: bool) -> float:
    """Have the script check each run's command, and return the bytes of memory that the largest run needs.

    This takes one new process of the command's own Python, which runs `check_in_child`.
    """
    path = script.copy or script.path
    if not re.search(rb"(?m)^[^#\n]*\bcli\.main\(", path.read_bytes()):
        print(f"{path.name} does not call cli.main, so its flags go unchecked.")
        return 0
    print("Checking each run's flags.", flush=True)
    words = next(iter(commands.values()))[: script.start]  # up to its Python, they may hold `conda run` or the like
    ends = [i + 1 for i, word in enumerate(words) if Path(word).name.startswith("python")]
    python = words[: ends[0]] if ends else [sys.executable]
    runs = {name: command[script.end :] for name, command in commands.items()}
    child = subprocess.run(
        # With --help, a script that lacks a main guard exits in place of training.
        [*python, "-B", "-c", f"import {__name__} as script; script.console.run(script.check_in_child)", "--help"],
        input=json.dumps([str(path), str(script.path.parent), runs, on_slurm]).encode(),
        stdout=subprocess.PIPE,
        env=variables,
    )
    require(child.returncode == 0, f"no run was started, since {path.name} failed its check; --no-check skips it")
    return max(map(float, re.findall(rb"A run needs (\S+) bytes", child.stdout)), default=0)


def check_in_child() -> None:
    """Import the script, which does not train it, and check each run. Errors and warnings go to the sweep's stderr."""
    path, user_folder, runs, on_slurm = json.load(sys.stdin)
    sys.path[:1] = [os.path.dirname(path), user_folder]
    spec: Any = importlib.util.spec_from_file_location("checked_script", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "Args"):
        return print(f"{os.path.basename(path)} has no Args, so its flags go unchecked.", file=sys.stderr)
    check_runs(module, runs, on_slurm)
    print(f"A run needs {checks.largest_memory_need} bytes")


def check_runs(module: Any, runs: dict[str, list[str]], on_slurm: bool) -> None:
    """`runs` has the flags of each run by name. They end with the sweep's own --env-id, --seed and --run-dir."""
    parsed: dict[tuple[str, ...], Any] = {}  # parsing and checking are slow, so neither is repeated for another seed
    checked, notes = set(), set()
    trainer = sys.modules[module.train.__module__] if hasattr(module, "train") else module  # it may be imported
    for name, words in runs.items():
        flags, (env_id, seed, run_dir) = tuple(words[:-6]), words[-5::2]
        try:
            if flags not in parsed:
                parsed[flags] = cli.parse(module.Args, words)
            args = dataclasses.replace(parsed[flags], env_id=env_id, seed=int(seed), run_dir=run_dir)
            _check_files(args, Path(str(trainer.__file__)))
            if (flags, env_id) not in checked and hasattr(trainer, "check"):
                checked.add((flags, env_id))
                trainer.check(args)
                if hasattr(trainer, "Accelerator") and not on_slurm:
                    notes.update(trainer.Accelerator(args).notes)
        except UsageError as error:
            if not (on_slurm and isinstance(error, checks.NotEnoughMemory)):  # the nodes have other memory
                raise UsageError(f"{name}: {error}") from None
    for note in notes:
        if note.startswith("warning:"):  # such as that the GPU is unusable
            print(note, file=sys.stderr)


read_model = functools.lru_cache(1)(models.read)  # many runs may start from one model


def _check_files(args: Any, script: Path) -> None:
    """A run that has started must match its folder, and a new one its --load-model."""
    folder = Path(args.run_dir)
    if (folder / layout.CONFIG).exists():
        try:
            saved = layout.read_config(folder)
        except UsageError:  # a damaged run fails by itself, and does not hold up the rest
            return
        config.require_same_experiment(folder, saved, args, saved["algorithm"])
        run_folder.require_same_script(folder, saved, script)
    elif getattr(args, "load_model", None):
        path = console.path(args.load_model)
        require(
            not path.is_dir() or (path / layout.SUMMARY).exists(),
            f"--load-model: {path} is not a finished run; wait for it, name a snapshot, or pass --no-check",
        )
        model = read_model(path.absolute())
        if not getattr(args, "transfer", False):
            models.require_made_for(model, str(model.algorithm), args.env_id)
