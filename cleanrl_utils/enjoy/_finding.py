"""Finding a model, what is known of its flags, and the script that plays it."""

import os
import re
from math import inf
from pathlib import Path
from typing import Any

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _layout, _player, _records, _snapshots, _sources, _weights, models
from cleanrl_utils.system import files


def find_model(args: Any) -> tuple[models.Model, Path | None]:
    """The model, with all that is known of its flags, and the local copy of the script that trained it."""
    sources = [args.run_dir, args.model_path, args.hf_repository or args.hf_entity]
    on_hub = not args.run_dir and not args.model_path
    require(
        sum(map(bool, sources)) == 1 or (on_hub and args.env_id),
        "give one of --run-dir, --model-path and --hf-repository",
    )
    require(args.run_dir or args.snapshot is None, "--snapshot needs --run-dir")
    saved: dict[str, Any] | None
    if args.run_dir:
        folder = Path(os.path.expanduser(args.run_dir))
        saved, (model, which) = _records.read_config(folder), _weights.of_run(folder, args.snapshot)
        if which:
            print(f"Playing {which}.")
    elif args.model_path:
        require(not os.path.isdir(args.model_path), f"--model-path: {args.model_path} is a folder; use --run-dir")
        model = models.read(args.model_path)
        folder = model.path.absolute().parents[model.path.absolute().parent.name == _layout.SNAPSHOTS]
        saved = _run_of(model, folder / _layout.CONFIG)
    else:
        model, saved = _from_hub(args)
    if saved is None:
        return model, None
    script = None if on_hub else _as_it_was(folder / Path(saved["script"]).name, model)
    return model._replace(algorithm=saved["algorithm"], flags=saved["args"] | model.flags), script


def _as_it_was(script: Path, model: models.Model) -> Path | None:
    """The version of a run's script that made a model, if it is there. A run keeps each one that was edited."""
    label = {} if model.path.name == _layout.STATE else models._label(model.path)
    edits = {path: re.fullmatch(r".+\.before-step-(\d+)(-\d+)?", path.stem) for path in script.parent.rglob("*.py")}
    kept = sorted((int(edit[1]), path) for path, edit in edits.items() if edit)
    versions = [path for _, path in kept if path.parent == script.parent and path.name.startswith(f"{script.stem}.")]
    for step, module in kept:
        if module not in versions and step >= label.get("step", inf):
            print(f"warning: this model was trained with {module}, and is played with that module's later version.")
    if not label.get("player") or not script.is_file():
        return script
    return next((path for path in (script, *versions) if _player.digest(path.read_bytes()) == label["player"]), None)


def _run_of(model: models.Model, path: Path | None) -> dict[str, Any] | None:
    """The configuration at `path`, if it is that of the run that saved `model`, or of an extension of it."""
    if path is None or not path.exists() or "format_version" not in files.read_json(path):
        return None
    saved = _records.read_config(path.parent)
    differences = {name for name, value in model.flags.items() if saved["args"].get(name) != value}
    return (
        saved
        if model.flags.get("env_id") and differences <= {"total_timesteps", *_snapshots.EVALUATION_FLAGS}
        else None
    )


def _from_hub(args: Any) -> tuple[models.Model, dict[str, Any] | None]:
    from cleanrl_utils import huggingface

    entity = args.hf_entity or "cleanrl"
    if args.hf_repository is None:
        require(args.env_id, "--hf-entity needs --env-id; or give --hf-repository")
        exp_name, seed = args.exp_name or "dqn_atari", 1 if args.seed is None else args.seed  # CleanRL's defaults
        repo_id, *older = huggingface._repo_ids(entity, args.env_id, exp_name, seed)
    else:
        repo_id, older = args.hf_repository if "/" in args.hf_repository else f"{entity}/{args.hf_repository}", []
    try:
        model_path, config_path = huggingface.download(repo_id, args.exp_name)
    except UsageError:
        if not older:
            raise
        model_path, config_path = huggingface.download(older[0], args.exp_name)
        print(f"There is no {repo_id}, so this is {older[0]}.")
    model = models.read(model_path)
    if not args.env_id and (default_name := re.fullmatch(r".*/(.+-v\d)-\w+-seed\d+", repo_id)):  # as CleanRL's are
        model = model._replace(flags={"env_id": default_name[1]} | model.flags)
    return model, _run_of(model, config_path)


def script_for(given: str | None, model: models.Model, copy: Path | None) -> tuple[Path, _sources.Sources]:
    """`--script`; else the run's own copy, if this account has trained with it; else the installed one, if it fits."""
    if given:
        path = Path(os.path.expanduser(given))
        require(path.is_file(), f"--script: there is no file {given}")
        return path, _sources.collect(path)
    sources = _sources.collect(copy) if copy and copy.is_file() else {}
    if copy and sources and _sources.are_known(sources):
        return copy, sources
    require(
        model.algorithm in models.SCRIPTS,
        f"{model.path} is not from an installed script; read the one that trained it, and pass that as --script",
    )
    # By path: importing it by name would prefer a downloaded namesake in the current folder.
    installed = Path(__file__).parents[2] / f"{models.SCRIPTS[str(model.algorithm)]}.py"
    if copy and sources:
        player = _player.digest(sources[copy.name])
    else:
        player = None if model.path.name == _layout.STATE else models._labelled(model.path)[1].get("player")
    if isinstance(player, str):
        require(
            _player.agree(player, _player.digest(installed.read_bytes())),
            f"{model.path} was trained with another network, policy or games than the installed {installed.name} has; "
            "read the script that trained it, and pass that as --script",
        )
    else:
        print(f"Playing with the installed {installed.name}. If the model comes from a copy whose network or games")
        print("were edited, read that copy and pass it as --script.")
    return installed, {installed.name: installed.read_bytes()}
