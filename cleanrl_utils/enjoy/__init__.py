"""Play a trained agent from a run folder, a model file or the Hugging Face Hub, and print its score.

python -m cleanrl_utils.enjoy --run-dir runs/cartpole --capture-video
"""

import dataclasses
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from cleanrl_utils import VIDEOS, agent, video
from cleanrl_utils.accelerate import gpu
from cleanrl_utils.envs import ids
from cleanrl_utils.errors import Stopped, UsageError, require
from cleanrl_utils.evals import Evaluation
from cleanrl_utils.storage import layout as layout
from cleanrl_utils.storage import models
from cleanrl_utils.system import console, files

# Where given, these replace the model's.
_SCRIPT_FLAGS = {*agent.PROTOCOL, "env_kwargs", *models.EVALUATION_FLAGS}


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
    """The environment. None: the one it was trained on."""
    seed: int | None = None
    """Seeds the environments and the actions. None: the run's, which repeats its final evaluation."""
    eval_episodes: int | None = None
    """Whole episodes to play. None: the run's number."""
    eval_epsilon: float | None = None
    """The probability of a random action, where the script has that flag. None: the run's."""
    distribution_mode: Literal["easy", "hard", "extreme", "memory", "exploration"] | None = None
    """Procgen's kind of level. None: the run's."""
    num_levels: int | None = None
    """How many Procgen levels to draw from; 0 is all. None: the run's."""
    start_level: int | None = None
    """The first Procgen level's id. None: the run's."""
    script: str | None = None
    """Take the network, policy and environments from this training script. It is run, so it must be one you trust."""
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
    eval_deterministic: bool | None = None
    """Take the likeliest or the mean action, where the script has that flag. None: the run's."""


def enjoy(args: Args) -> Evaluation:
    if args.json:
        files.require_writable(console.path(args.json).parent, "--json")
        require(not console.path(args.json).is_dir(), f"--json: {args.json} is a folder; name a file")
    if args.capture_video or args.inspect:
        video.require_ffmpeg()
        files.require_writable(VIDEOS, "--capture-video or --inspect")
    model = _find_model(args)
    print(f"Playing {models.describe(model)}.")
    given = {name: value for name, value in vars(args).items() if name in _SCRIPT_FLAGS and value is not None}
    device = "cuda" if args.cuda and torch.cuda.is_available() else "cpu"
    player = agent.Agent(model, args.script, device, given)
    flags = vars(player.args)
    if device == "cuda":  # compute as the run's own evaluation did
        precision = flags.get("precision") or ("tf32" if flags.get("cuda", True) else "fp32")
        gpu.set_arithmetic(precision, flags.get("torch_deterministic", True))

    name = f"{files.safe_name(player.args.env_id)}__enjoy__{player.args.seed}__{int(time.time())}"
    options: dict[str, Any] = {"video_name": name if args.capture_video else None}
    with ExitStack() as stack:
        if args.render:
            options["show"] = stack.enter_context(window(player.args.env_id))
        if args.inspect:
            from cleanrl_utils.enjoy.inspector import Inspector

            options["watch"] = stack.enter_context(closing(Inspector(player, model, f"{name}-inspect")))
        evaluation = player.play(player.args, held_out=args.num_levels is None and args.start_level is None, **options)

    result = agent.described(evaluation, player.args)
    _print(evaluation, result, "Levels")
    if evaluation.held_out:
        _print(evaluation.held_out, result["held_out"], "Held-out levels")
        print(f"Generalisation gap: {result['generalization_gap']:.2f}")
    if args.json:
        files.write_json(console.path(args.json), result)
    for path in VIDEOS.glob(f"{name}*/*.mp4"):
        print(f"Video: {path}")
    return evaluation


def _find_model(args: Args) -> models.Model:
    local, remote = args.run_dir or args.model_path, args.hf_repository or args.hf_entity
    sources = [source for source in (args.run_dir, args.model_path, remote) if source]
    require(
        len(sources) <= 1 and (local or args.hf_repository or args.env_id),
        "give one of --run-dir, --model-path and --hf-repository",
    )
    require(args.run_dir or args.snapshot is None, "--snapshot needs --run-dir")
    if local:
        return agent.on_disk(console.path(local), args.snapshot)
    from cleanrl_utils import huggingface

    # The defaults are CleanRL's.
    seed = 1 if args.seed is None else args.seed
    name = args.hf_repository or huggingface.default_repo_id("", str(args.env_id), args.exp_name or "dqn_atari", seed)
    return agent.on_hub(name if "/" in name else f"{args.hf_entity or 'cleanrl'}/{name}", args.exp_name)


def _print(evaluation: Evaluation, result: dict[str, Any], heading: str) -> None:
    """One set of episodes. `result` is what `agent.described` gives for them."""
    if "num_levels" in result:
        first, count = result.get("start_level", 0), result["num_levels"]
        levels = f"{first:,} to {first + count - 1:,}" if count else "all"
        print(f"{heading}: {levels}, in {result.get('distribution_mode', '')} mode")
    for i, score in enumerate(evaluation.returns):
        level = f", level {evaluation.levels[i]}" if evaluation.levels else ""
        cut = f" (reached the {evaluation.limit})" if evaluation.cut[i] else ""
        print(f"episode {i}: return {score:g}, length {evaluation.lengths[i]}{level}{cut}")
    print(f"{result['env_id']}: {dataclasses.replace(evaluation, held_out=None)}")
    if result["interval"]:
        print(f"95% interval of the mean: {console.readable(*result['interval'], between=' to ')}")
    if result["normalized_score"] is not None:
        print(f"Score: {result['normalized_score']:.3f}, {ids.identify(result['env_id'])[0].scale}")


@contextmanager
def window(title: str) -> Iterator[Callable]:
    """Gives `show(envs)`, which keeps their speed. Closing the window or Escape stops the program, like Ctrl-C."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    try:
        pygame.display.init()
    except pygame.error as error:
        raise UsageError(f"--render cannot open a window ({error}); use --capture-video") from None
    is_visible = pygame.display.get_driver() not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
    require(is_visible, "--render needs a screen, and there is none; use --capture-video")
    pygame.display.set_caption(title)
    clock = pygame.time.Clock()

    def show(envs: Any) -> None:
        frame = video.as_rgb(envs.render()[0])
        image = pygame.transform.scale_by(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), video.zoom(frame))
        screen = pygame.display.get_surface() or pygame.display.set_mode(image.get_size())
        screen.blit(image, (0, 0))
        pygame.display.flip()
        clock.tick(video.rate(envs))
        for event in pygame.event.get():
            if event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                raise Stopped(signal.SIGINT)

    try:
        yield show
    finally:
        pygame.display.quit()
