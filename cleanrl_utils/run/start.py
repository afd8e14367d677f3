"""What a start of a run finds in its folder (nothing, a checkpoint or a finished run), and what it records there."""

import contextlib
import platform
import shlex
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cleanrl_utils import VIDEOS, __version__, config, contract
from cleanrl_utils.errors import require
from cleanrl_utils.storage import checkpoint, layout, run_folder, script_code
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import files
from cleanrl_utils.system.console import say

_LIBRARIES = ("torch", "numpy", "gymnasium", "envpool", "ale-py", "stable-baselines3")


class Code:
    """The script and the modules beside it, read as the run begins, so that a later edit is not taken for them."""

    def __init__(self, script: Path, env_id: str) -> None:
        require(script.is_file(), "a run keeps a copy of its script, so the script has to be a file")
        self.script = script
        self.sources = script_code.collect(script, env_id, Path())
        self.without_environment = script_code.collect(script)


class Start(NamedTuple):
    path: Path
    name: str
    is_finished: bool
    saved: dict[str, Any]  # the checkpoint's `state.pt`; empty if training begins at step 0


def check_flags(args: Any) -> None:
    contract.require_flags(args, *contract.Flags.__annotations__)
    require(args.resume is None, "--resume would be ignored; begin train with `args = config.with_saved_flags(args)`")
    require(args.load_model or not getattr(args, "transfer", False), "--transfer needs --load-model")
    require(args.load_model != "", "--load-model cannot be empty; name a file or a run folder, or leave the flag out")
    for name, read_back in config.typed_flags(type(args), config.plain_flags(args)).items():
        given = getattr(args, name)
        require(
            type(given) is type(read_back) or isinstance(given, list | tuple | np.generic) or name in config.FREE_FLAGS,
            f"{config.flag(name)} is a {type(given).__name__}, which a resume would read back as text; "
            "use numbers, text, paths, enums, or tuples of those",
        )


def claim(folder: RunFolder, args: Any, algorithm: str, code: Code) -> Start:
    """Lock the folder and read it, changing nothing. Refuses now what would fail after hours of training."""
    if args.capture_video:
        from cleanrl_utils import video

        video.require_ffmpeg()
        files.require_writable(VIDEOS, "--capture-video")
    stem = f"{files.safe_name(args.env_id)}__{files.safe_name(args.exp_name)}__{args.seed}"
    folder.claim(stem, in_new_subfolder=not args.run_dir, with_videos=args.capture_video)
    saved: dict[str, Any] = {}
    if folder.config:
        config.require_same_experiment(folder.path, folder.config, args, algorithm)
        run_folder.require_same_script(folder.path, folder.config, code.script)
        if _is_finished(folder, args, code):
            return Start(folder.path, folder.name, True, saved)
        saved = _checkpoint_to_resume(folder, args.total_timesteps)
    if args.upload_model:
        from cleanrl_utils import huggingface

        huggingface.announce(args, folder.run_id, list(code.sources))
    return Start(folder.path, folder.name, False, saved)


def _is_finished(folder: RunFolder, args: Any, code: Code) -> bool:
    """A larger total, or a `--save-model` that it lacks, takes a finished run up again."""
    lacks_model = args.save_model and not any((folder.path / name).exists() for name in folder.models())
    has_new_total = args.total_timesteps != folder.config["args"]["total_timesteps"]
    if not layout.read_summary(folder.path) or lacks_model or has_new_total:
        return False
    say(f"{folder.path} is already finished. A larger --total-timesteps extends it.")
    copy = layout.script_copy(folder.path, folder.config)
    kept = script_code.collect(copy, args.env_id) if copy.is_file() else code.sources
    if script_code.digest(*kept.values()) != script_code.digest(*code.sources.values()):
        say("The script or its modules have been edited since; to train with the edit, choose another --run-dir.")
    if args.save_model or args.eval_every:
        say("To evaluate it again, or with other flags, use cleanrl_utils.enjoy.")
    if args.upload_model:
        say(f"To upload it: python -m cleanrl_utils.huggingface {shlex.quote(str(folder.path))}")
    return True


def _checkpoint_to_resume(folder: RunFolder, total: int) -> dict[str, Any]:
    folder.require_writable_contents()
    state = checkpoint.read_state(folder.path / layout.CHECKPOINT)
    if state is None:
        require(
            not layout.read_summary(folder.path),
            f"{folder.path} is finished and its checkpoint is gone; choose another --run-dir",
        )
        require(
            not folder.written["checkpoint"],
            f"{folder.path / layout.CHECKPOINT / layout.STATE} is missing and the run was left untouched; "
            "put back a copy, or start again in another --run-dir",
        )
        say("This run ended before its first checkpoint, so it starts again from step 0.")
        return {}
    step, before = state["counters"]["global_step"], folder.config["args"]["total_timesteps"]
    if total != before:
        require(
            total >= step,
            f"--total-timesteps {total} is below the {step:,} steps that {folder.path} has done; give {step} or more",
        )
        say(
            f"{'Extending' if total > before else 'Shortening'} the run from {before:,} to {total:,} steps. Its "
            "schedules (exploration, annealing, resets) now follow the new total, so they may jump."
        )
    return state


def describe(
    args: Any, algorithm: str, code: Code, folder: RunFolder, device: str, step: int, origin: str | None
) -> dict[str, Any]:
    """The new `config.json`. `origin` is a hash of how the model of `--load-model` was trained."""
    versions = {"python": platform.python_version(), "onefile-rl": __version__}
    for name in _LIBRARIES:
        versions[name] = next((found.version for found in metadata.distributions(name=name)), "not installed")
    commit = ""
    with contextlib.suppress(OSError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=code.script.parent, capture_output=True, text=True).stdout.strip()
    earlier_starts = [start for start in layout.starts(folder.config) if start["step"] < step] if step else []
    this_start = {"step": step, "total": args.total_timesteps, "device": device, "versions": versions}
    this_start["elsewhere"] = script_code.elsewhere(code.sources, args.env_id)
    return {
        "format_version": layout.FORMAT_VERSION,
        "algorithm": algorithm,
        "script": code.script.name,
        "args": config.plain_flags(args),
        "defaults": config.plain_flags(type(args)()),  # a report takes an older run without a flag to have had these
        "free_flags": config.free_flags(args),
        "device": device,
        "versions": versions,
        "git_commit": commit or None,
        "run_name": folder.name,
        "wandb_id": folder.run_id,
        "starts": [*earlier_starts, this_start],
        "origin": origin,
        "lineage": script_code.digest(*code.without_environment.values(), f"origin = {origin!r}".encode()),
    }
