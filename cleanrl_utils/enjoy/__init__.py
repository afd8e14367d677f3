"""Play a trained agent from a run folder, a model file or the Hugging Face Hub, and report its score."""

import dataclasses
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from cleanrl_utils import agent, scores, video
from cleanrl_utils.accelerate import gpu
from cleanrl_utils.enjoy.window import Window
from cleanrl_utils.envs import atari, require_frames, suites
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, loop
from cleanrl_utils.scores import stats
from cleanrl_utils.storage import models
from cleanrl_utils.system import console, files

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
    """With --env-id, the owner of a repository with the default name. None: cleanrl."""
    exp_name: str | None = None
    """The experiment's name, in a repository's default name. None: dqn_atari."""
    env_id: str | None = None
    """The game. None: the one it was trained on."""
    seed: int | None = None
    """Seeds the games and the actions. None: the run's, which repeats its final evaluation."""
    eval_episodes: int | None = None
    """Whole episodes to play. None: the run's number."""
    eval_epsilon: float | None = None
    """The chance of a random action, where the script has that flag. None: the run's."""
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
    snapshot: str | None = None
    """With --run-dir, play the snapshot from this step, or the best one: --snapshot best."""
    inspect: bool = False
    """Record the first episode with the network's input, and what it makes of each action."""
    max_episode_frames: int | None = None
    """Cut an Atari game after this many frames; 18000 is the papers' five minutes. None: the run's."""
    env_kwargs: str | None = None
    """More arguments for gym.make, as JSON, where the script has that flag. None: the run's."""


def enjoy(args: Args) -> Evaluation:
    json_path = args.json and str(console.path(args.json))
    if json_path:
        files.require_writable(Path(json_path).parent, "--json")
        require(not Path(json_path).is_dir(), f"--json: {json_path} is a folder; name a file")
    if args.capture_video or args.inspect:
        video.require_ffmpeg()
        files.require_writable(video.folder_of(""), "--inspect" if args.inspect else "--capture-video")
    model, copy = find_model(args)
    if args.run_dir:
        print(f"Playing {models.describe(model)}.")
    device = "cuda" if args.cuda and torch.cuda.is_available() else "cpu"
    player = agent.Agent(model, copy, args.script, device, _given(args))
    script, settings, network = player._script, player.args, player.network
    if device == "cuda":  # as in the run's own evaluation
        flags = {"cuda": True, "torch_deterministic": True} | vars(settings)
        precision = flags.get("precision") or ("tf32" if flags["cuda"] else "fp32")
        gpu.set_arithmetic(precision, flags["torch_deterministic"])
    if args.capture_video or args.inspect or args.render:
        require_frames(player._envs)

    with player._code, ExitStack() as stack:
        name = f"{files.safe_name(settings.env_id)}__enjoy__{settings.seed}__{int(time.time())}"
        video_name = name if args.capture_video else None
        show = stack.enter_context(closing(Window(settings.env_id))).show if args.render else None
        watch = None
        if args.inspect:
            from cleanrl_utils.enjoy._inspector import Inspector

            watch = Inspector(script, settings, network, f"{name}-inspect", *_captions(model, settings))
            stack.callback(watch.close)
        evaluation = loop.play(script, settings, network, video_name, show, watch=watch)
        has_own_levels = all(getattr(args, name) is None for name in LEVEL_FLAGS[1:])
        if has_own_levels and (unseen := loop.on_held_out_levels(settings)):
            evaluation.held_out = loop.play(script, unseen, network, show=show)

    report(evaluation, str(model.algorithm), settings, json_path)
    for folder in (name, f"{name}-inspect"):
        if path := video.newest(video.folder_of(folder)):
            print(f"Video: {path}")
    return evaluation


def find_model(args: Args) -> tuple[models.Model, Path | None]:
    """The model, with all that is known of its flags, and the local copy of the script that trained it."""
    sources = [args.run_dir, args.model_path, args.hf_repository or args.hf_entity]
    local = args.run_dir or args.model_path
    require(
        sum(map(bool, sources)) == 1 or (not local and args.env_id),
        "give one of --run-dir, --model-path and --hf-repository",
    )
    require(args.run_dir or args.snapshot is None, "--snapshot needs --run-dir")
    if local:
        return agent._on_disk(console.path(local), args.snapshot)
    from cleanrl_utils import huggingface

    entity = args.hf_entity or "cleanrl"
    if args.hf_repository:
        repo_ids = [args.hf_repository if "/" in args.hf_repository else f"{entity}/{args.hf_repository}"]
    else:
        require(args.env_id, "--hf-entity needs --env-id; or give --hf-repository")
        exp_name, seed = args.exp_name or "dqn_atari", 1 if args.seed is None else args.seed  # CleanRL's defaults
        repo_ids = huggingface._repo_ids(entity, str(args.env_id), exp_name, seed)
    return agent._on_hub(repo_ids, args.exp_name), None


def _given(args: Args) -> dict[str, Any]:
    shared = ("env_id", "env_kwargs", "seed", "eval_episodes", "eval_epsilon", "max_episode_frames", *LEVEL_FLAGS)
    return {name: getattr(args, name) for name in shared if getattr(args, name) is not None}


def _captions(model: models.Model, settings: Any) -> tuple[str, str]:
    suite, game = suites.identify(settings.env_id)
    step = model.label.get("step")
    facts: list[Any] = [model.flags.get("exp_name"), isinstance(step, int) and f"after {step:,} steps of training"]
    facts += [getattr(settings, "distribution_mode", None) and f"{settings.distribution_mode} mode"]
    title = game if suite is suites.OTHER else game.replace("_", " ").title()
    return f"{str(model.algorithm or 'An agent').replace('_', '-').upper()} plays {title}", ", ".join(
        filter(None, facts)
    )


def report(evaluation: Evaluation, algorithm: str, settings: Any, json_path: str | None) -> None:
    result = evaluation.as_dict() | _describe(evaluation, settings, "Levels")
    if evaluation.held_out:
        result["held_out"] |= _describe(evaluation.held_out, loop.on_held_out_levels(settings), "Held-out levels")
        print(f"Generalisation gap: {result['generalization_gap']:.2f}")
    if json_path:
        files.write_json(Path(json_path), result)


def _describe(evaluation: Evaluation, settings: Any, heading: str) -> dict[str, Any]:
    """Print one set of episodes, and give what `--json` adds about it."""
    if hasattr(settings, "num_levels"):
        first, mode = getattr(settings, "start_level", 0), getattr(settings, "distribution_mode", "easy")
        ids = f"{first:,} to {first + settings.num_levels - 1:,}" if settings.num_levels else "all"
        print(f"{heading}: {'the one level' if mode == 'exploration' else ids}, in {mode} mode")
    for i, (score, length, cut) in enumerate(zip(evaluation.returns, evaluation.lengths, evaluation.cut, strict=True)):
        level = f", level {evaluation.levels[i]}" if evaluation.levels else ""
        print(
            f"episode {i}: return {score:g}, length {length}{level}{f' (cut at the {evaluation.limit})' if cut else ''}"
        )
    interval = stats.interval([evaluation.returns], stats.mean)
    print(f"{settings.env_id}: {dataclasses.replace(evaluation, held_out=None)}")
    if interval:
        print(f"95% interval of the mean: {interval[0]:.2f} to {interval[1]:.2f}")
    normalized = scores.normalized(evaluation.mean, settings.env_id, getattr(settings, LEVEL_FLAGS[0], ""))
    if normalized is not None:
        print(f"Score: {normalized:.3f}, {suites.identify(settings.env_id)[0].scale}")
    names = ("env_id", "seed", *LEVEL_FLAGS, *atari.Protocol._fields)
    protocol = {name: getattr(settings, name) for name in names if hasattr(settings, name)}
    levels = {"levels": evaluation.levels} if evaluation.levels else {}
    return {"interval": interval, "normalized_score": normalized} | levels | protocol
