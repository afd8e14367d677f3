"""Play a trained agent from a run folder, a model file or the Hugging Face Hub, and report its score."""

import dataclasses
import re
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch

from cleanrl_utils import checks, config, scores, video
from cleanrl_utils.enjoy.window import Window
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, dqn_eval, ppo_eval
from cleanrl_utils.scores import stats
from cleanrl_utils.storage import checkpoint, models, trust
from cleanrl_utils.system import files

LEVEL_FLAGS = ("distribution_mode", "num_levels", "start_level")


@dataclass
class Args:
    run_dir: str | None = None
    """A run folder. If it has no model file, its checkpoint is played."""
    model_path: str | None = None
    """A model file, CleanRL's too."""
    hf_repository: str | None = None
    """A Hub repository, as user/name."""
    hf_entity: str | None = None
    """With --env-id and --exp-name, the owner of a repository with the default name. None: cleanrl."""
    exp_name: str | None = None
    """The experiment's name, as in dqn_atari."""
    env_id: str | None = None
    """The game. None: the one it was trained on."""
    seed: int | None = None
    """Seeds the games and the actions. None: the run's, which repeats its final evaluation."""
    eval_episodes: int | None = None
    """Whole episodes to play. None: the run's number."""
    eval_epsilon: float | None = None
    """DQN's chance of a random action. None: the run's."""
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] | None = None
    """Procgen's kind of level. None: the run's."""
    num_levels: int | None = None
    """How many Procgen levels to draw from; 0 is all. None: the run's."""
    start_level: int | None = None
    """The first Procgen level's id. None: the run's."""
    script: str | None = None
    """Take the network and games from this training script. It is run, so it must be one you trust."""
    capture_video: bool = False
    """Record the first episode under videos/."""
    render: bool = False
    """Watch in a window."""
    json: str | None = None
    """Write the returns and lengths to this file."""
    cuda: bool = True
    """Use a CUDA GPU when there is one."""


def find_model(args: Args) -> tuple[models.Model, Path | None]:
    """The model, with all that is known of its flags, and the local copy of the script that trained it."""
    sources = [args.run_dir, args.model_path, args.hf_repository or args.hf_entity]
    on_hub = not args.run_dir and not args.model_path
    require(
        sum(map(bool, sources)) == 1 or (on_hub and args.env_id and args.exp_name),
        "give one of --run-dir, --model-path and --hf-repository",
    )
    saved = None
    if args.run_dir:
        folder = Path(args.run_dir)
        saved = config.read(folder)
        model = _from_run(folder, saved)
    elif args.model_path:
        model = models.read(args.model_path)
        folder = model.path.parent
        saved = _run_of(model, folder / "config.json")
    else:
        model, saved = _from_hub(args)
    if saved is None:
        return model, None
    script = None if on_hub else folder / Path(saved["script"]).name
    return model._replace(algorithm=saved["algorithm"], flags=saved["args"] | model.flags), script


def _from_run(folder: Path, saved: dict[str, Any]) -> models.Model:
    path = models.path_in(folder, str(saved["args"].get("exp_name")))
    is_current = path.exists() and (folder / "summary.json").exists()
    state = None if is_current else checkpoint.read_state(folder / "checkpoint")
    if state is None:
        require(path.exists(), f"{folder} has no model and no checkpoint yet")
        return models.read(path)
    print(f"Playing the checkpoint from step {state['counters']['global_step']:,}.")
    return models.Model(folder / "checkpoint" / "state.pt", next(iter(state["parts"].values())), None, {})


def _run_of(model: models.Model, path: Path | None) -> dict[str, Any] | None:
    """The configuration at `path`, if it is that of the run that saved `model`."""
    if path is None or not path.exists() or "format_version" not in files.read_json(path):
        return None
    saved = config.read(path.parent)
    return saved if model.flags.get("env_id") and model.flags.items() <= saved["args"].items() else None


def _from_hub(args: Args) -> tuple[models.Model, dict[str, Any] | None]:
    from cleanrl_utils import huggingface

    repo_id, entity = args.hf_repository, args.hf_entity or "cleanrl"
    if repo_id is None:
        require(args.env_id and args.exp_name, "--hf-entity needs --env-id and --exp-name; or give --hf-repository")
        seed = 1 if args.seed is None else args.seed
        repo_id = huggingface.default_repo_id(entity, str(args.env_id), str(args.exp_name), seed)
    elif "/" not in repo_id:
        repo_id = f"{entity}/{repo_id}"
    model_path, config_path = huggingface.download(repo_id, args.exp_name)
    model = models.read(model_path)
    if not args.env_id and (default_name := re.fullmatch(r".*/(.+-v\d)-\w+-seed\d+", repo_id)):  # as CleanRL's are
        model = model._replace(flags={"env_id": default_name[1]} | model.flags)
    return model, _run_of(model, config_path)


def find_script(args: Args, model: models.Model, copy: Path | None) -> ModuleType:
    """`--script`; else the run's own copy, if this account has trained with it; else the installed script."""
    if args.script:
        require(Path(args.script).is_file(), f"--script: there is no file {args.script}")
        return _import(Path(args.script))
    require(model.algorithm in models.SCRIPTS, f"{model.path} is neither a DQN nor a PPO model; name its --script")
    # By path: importing it by name would prefer a downloaded namesake in the current folder.
    installed = Path(__file__).parents[2] / f"{models.SCRIPTS[str(model.algorithm)]}.py"
    source = copy.read_bytes() if copy and copy.is_file() else None
    if copy and source and trust.is_known(source):
        return _import(copy)
    if source != installed.read_bytes():
        print(f"Playing with the installed {installed.name}. If the model comes from a copy whose network or games")
        print("were edited, read that copy and pass it as --script.")
    return _import(installed)


def _import(path: Path) -> ModuleType:
    module = sys.modules["played_script"] = ModuleType("played_script")  # dataclasses look their module up
    module.__file__ = str(path.resolve())
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def settings_for(args: Args, script: ModuleType, model: models.Model, algorithm: str) -> Any:
    """The script's `Args`: its defaults, then the model's flags, then the ones given here."""
    names = {field.name for field in dataclasses.fields(script.Args)}
    shared = ("env_id", "seed", "eval_episodes", "eval_epsilon", *LEVEL_FLAGS)
    given = {name: getattr(args, name) for name in shared if getattr(args, name) is not None}
    for name in given:
        require(name in names, f"{config.flag(name)} does not apply to a {algorithm.upper()} model")
    require(args.env_id or "env_id" in model.flags, f"{model.path} does not say which game it plays; give --env-id")
    if args.distribution_mode == "exploration":  # one fixed level, whatever the run trained on
        given = {"num_levels": 0} | given
    if given.get("num_levels") == 0:
        given = {"start_level": 0} | given
    settings = script.Args(**{name: value for name, value in (model.flags | given).items() if name in names})
    checks.between(settings, 0, 2**32 - 1, "seed")
    checks.between(settings, 1, 1_000_000, "eval_episodes")
    return settings


def enjoy(args: Args) -> Evaluation:
    if args.json:
        files.require_writable(Path(args.json).parent, "--json")
        require(not Path(args.json).is_dir(), f"--json: {args.json} is a folder; name a file")
    if args.capture_video:
        video.require_ffmpeg()
        files.require_writable(video.folder_of(""), "--capture-video")
    model, copy = find_model(args)
    script = find_script(args, model, copy)
    algorithm = "dqn" if hasattr(script, "QNetwork") else "ppo"
    require(algorithm == "dqn" or hasattr(script, "Agent"), f"{script.__file__} defines neither QNetwork nor Agent")
    settings = settings_for(args, script, model, algorithm)
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    name = f"{files.safe_name(settings.env_id)}__enjoy__{settings.seed}__{int(time.time())}"
    video_name = name if args.capture_video else None

    with ExitStack() as stack:
        show = stack.enter_context(closing(Window(settings.env_id))).show if args.render else None
        if algorithm == "dqn":
            network = dqn_eval.load(model, script.make_env, settings.env_id, script.QNetwork).to(device)
            protocol = settings.env_id, settings.eval_episodes, settings.seed, settings.eval_epsilon
            evaluation = dqn_eval.play(network, script.make_env, *protocol, video_name, show)
        else:
            network = ppo_eval.load(model, script.make_envs, settings, script.Agent).to(device)
            evaluation = ppo_eval.play(network, script.make_envs, settings, video_name, show)

    report(evaluation, algorithm, settings, args.json)
    if video_name:
        print(f"Video: {video.newest(video.folder_of(video_name))}")
    return evaluation


def report(evaluation: Evaluation, algorithm: str, settings: Any, json_path: str | None) -> None:
    for i, (score, length, cut) in enumerate(zip(evaluation.returns, evaluation.lengths, evaluation.cut, strict=True)):
        print(f"episode {i}: return {score:g}, length {length}{' (cut at the frame cap)' * cut}")
    interval = stats.interval([evaluation.returns], stats.mean)
    print(f"{settings.env_id}: {evaluation}")
    if interval:
        print(f"95% interval of the mean: {interval[0]:.2f} to {interval[1]:.2f}")
    normalized = scores.normalize(evaluation.mean, algorithm, settings.env_id, getattr(settings, LEVEL_FLAGS[0], ""))
    if normalized is not None:
        print(f"Score: {normalized:.3f}, {scores.SOURCES[algorithm]}")
    if json_path:
        protocol = {
            name: getattr(settings, name) for name in ("env_id", "seed", *LEVEL_FLAGS) if hasattr(settings, name)
        }
        Path(json_path).parent.mkdir(parents=True, exist_ok=True)
        extras = {"interval": interval, "normalized_score": normalized}
        files.write_json(Path(json_path), evaluation.as_dict() | extras | protocol)
