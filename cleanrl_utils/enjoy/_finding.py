"""Finding a model, what is known of its flags, and the script that plays it."""

import re
from pathlib import Path
from typing import Any

from cleanrl_utils import SCRIPTS, _released
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _layout, _sources, models, trust
from cleanrl_utils.system import _console, files


def find_model(args: Any) -> tuple[models.Model, Path | None]:
    """The model, with all that is known of its flags, and the local copy of the script that trained it."""
    sources = [args.run_dir, args.model_path, args.hf_repository or args.hf_entity]
    on_hub = not args.run_dir and not args.model_path
    require(
        sum(map(bool, sources)) == 1 or (on_hub and args.env_id),
        "give one of --run-dir, --model-path and --hf-repository",
    )
    require(args.run_dir or args.snapshot is None, "--snapshot needs --run-dir")
    if on_hub:
        return _from_hub(args), None
    path = _console.path(args.run_dir or args.model_path)
    if args.run_dir or path.is_dir():
        folder, model = path, models._of_run(path, args.snapshot)
        print(f"Playing {models._which(model)}.")
        config = _layout.read_config(folder)
    else:
        model, folder = models.read(path), path.absolute().parent
        if folder.name == _layout.SNAPSHOTS:
            folder = folder.parent
        config = _run_of(model, folder)
    return (
        (model._from_run(config), _as_it_was(_layout.script_copy(folder, config), model)) if config else (model, None)
    )


def _as_it_was(script: Path, model: models.Model) -> Path | None:
    """The version of a run's script that made a model, if it is there. A run keeps each one that was edited."""
    if not script.is_file():
        return None
    for name in list(_sources.collect(script))[1:]:
        for step, module in _sources.earlier_versions(script.parent / name):
            if step >= model.label.get("step", step + 1):
                print(f"warning: this model was trained with {module}, and is played with that module's later version.")
    versions, player = [script, *(path for _, path in _sources.earlier_versions(script))], model.label.get("player")
    return next((path for path in versions if player in (None, _sources.player(path.read_bytes()))), None)


def _run_of(model: models.Model, folder: Path) -> dict[str, Any]:
    """The configuration in `folder`, if it is that of the run that saved `model`, or of an extension of it."""
    if not (folder / _layout.CONFIG).exists() or "format_version" not in files.read_json(folder / _layout.CONFIG):
        return {}
    config = _layout.read_config(folder)
    differences = {name for name, value in model.flags.items() if config["args"].get(name) != value}
    return config if "env_id" in model.flags and differences <= {"total_timesteps", *models._EVALUATION_FLAGS} else {}


def _from_hub(args: Any) -> models.Model:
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
    config = config_path and _run_of(model, config_path.parent)
    return model._from_run(config) if config else model


def script_for(given: str | None, model: models.Model, copy: Path | None) -> tuple[Path, _sources.Sources]:
    """`--script`; else the run's own copy, if this account has trained with it; else the installed one, if it fits."""
    if given:
        path = _console.path(given)
        require(path.is_file(), f"--script: there is no file {given}")
        return path, _sources.collect(path)
    player = model.label.get("player")
    if copy and copy.is_file():
        sources = _sources.collect(copy)
        if all(map(trust.is_known, _sources.signed(sources))):
            return copy, sources
        player = _sources.player(sources[copy.name])
    require(
        model.algorithm in SCRIPTS,
        f"{model.path} is not from an installed script; read the one that trained it, and pass that as --script",
    )
    installed = models._installed(str(model.algorithm))
    if player != _sources.player(installed.read_bytes()):
        require(
            player in (None, *_released.PLAYERS),
            f"{model.path} was trained with another network, policy or games than the installed {installed.name} has; "
            "read the script that trained it, and pass that as --script",
        )
        print(
            f"Playing with the installed {installed.name}. If its network or games differ from those of the script that"
        )
        print("trained the model, read that script and pass it as --script.")
    return installed, {installed.name: installed.read_bytes()}
