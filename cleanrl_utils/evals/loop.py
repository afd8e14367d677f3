"""The one evaluation loop. A script's `make_envs` gives the environments, and its `make_policy` the actions.

Episodes are played in rounds, and the policy acts for all of a round's episodes at once. A round has one vector
environment where stepping is cheap (Procgen), and otherwise one for each episode, so that a finished one costs nothing.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from cleanrl_utils import seeding
from cleanrl_utils.envs import action_masks, episode_reports, guard, ids, procgen, recorded, require_frames
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, act, finite_outputs, playing
from cleanrl_utils.system import signals
from cleanrl_utils.system.console import say

_CHECK_EVERY = 64  # steps between checks that the network's outputs are finite, which wait for each layer
_LINE_SECONDS = 30  # between lines of progress


def evaluate(script: Any, args: Any, network: nn.Module, video_name: str | None = None, **viewers: Any) -> Evaluation:
    """Play the training levels and, if they are limited, levels outside them. `viewers` are `show` and `watch`."""
    evaluation = play(script, args, network, video_name, **viewers)
    if held_out := on_held_out_levels(args):
        evaluation.held_out = play(script, held_out, network, show=viewers.get("show"))
    return evaluation


def try_out(script: Any, args: Any, network: nn.Module) -> None:
    """Play two steps, to find before training what would fail after it."""
    play(script, _with(args, eval_episodes=1), network, max_steps=2)


def on_held_out_levels(args: Any) -> Any:
    """The flags for the levels outside training's. None if training has them all."""
    if getattr(args, "num_levels", 0) and hasattr(args, "start_level"):
        count, first = procgen.held_out(args.num_levels, args.start_level)
        return _with(args, num_levels=count, start_level=first)
    return None


def for_evaluation(args: Any) -> Any:
    """Atari is evaluated on the wrappers that published scores use."""
    on_envpool = getattr(args, "env_backend", None) == "envpool" and ids.identify(args.env_id)[0] is ids.ATARI
    return _with(args, env_backend="gymnasium") if on_envpool else args


def _with(args: Any, **flags: Any) -> Any:
    other = copy.copy(args)
    vars(other).update(flags)
    return other


def play(
    script: Any,
    args: Any,
    network: nn.Module,
    video_name: str | None = None,
    show: Callable | None = None,
    watch: Callable | None = None,
    max_steps: int | None = None,
) -> Evaluation:
    """Play `args.eval_episodes` episodes, and record the first if there is a `video_name`.

    With `show(envs)`, they are played one by one, and it is called before each step.
    `watch(envs, obs, action, score)` is called before each step of the first episode.
    """
    require(args.eval_episodes >= 1, f"--eval-episodes must be 1 or more, not {args.eval_episodes}")
    suite, args = ids.of(args), _with(for_evaluation(args), capture_video=bool(video_name or show or watch))
    suite = suite._replace(max_steps=max_steps or suite.max_steps)
    all_seeds = seeding.derive(args.seed, args.eval_episodes, "evaluation")
    evaluation, last_line = Evaluation([], [], [], limit=suite.limit), time.monotonic()

    while seeds := all_seeds[len(evaluation.returns) :][: 1 if show else suite.games_at_once]:
        with playing(network) as device, ExitStack() as stack:
            seeding.seed_everything(seeds[0], device)  # for a network or wrapper that uses the global generators
            groups = []
            for start in range(0, len(seeds), suite.games_per_env):
                group_seeds = seeds[start : start + suite.games_per_env]
                envs = script.make_envs(args, group_seeds)
                if video_name:
                    envs = recorded(envs, video_name)
                    envs.recorder.episodes, video_name = 1, None
                envs = guard.guarded(guard.closing(envs, stack), args.env_id)
                groups.append(_Episodes(envs, group_seeds, start, suite))

            policy = script.make_policy(args, network, seeds)
            for step, running in enumerate(_play_round(groups, policy, device, show, watch)):
                if time.monotonic() - last_line >= _LINE_SECONDS:
                    last_line, done = time.monotonic(), len(evaluation.returns) + len(seeds) - running
                    say(f"evaluating: {done} of {len(all_seeds)} episodes over, {running} at step {step:,}")
        watch = None
        for group in groups:
            evaluation.returns += group.returns.tolist()
            evaluation.lengths += group.lengths.tolist()
            evaluation.cut += group.cut.tolist()
            evaluation.levels += group.levels
    return evaluation


def _play_round(groups: list["_Episodes"], policy: Any, device: torch.device, show: Any, watch: Any) -> Iterator[int]:
    """Step until every episode is over. Before each step, yields the number that are still running."""
    first = groups[0]
    if show or watch:
        require_frames(first.envs)
    while groups := [group for group in groups if group.running.any()]:
        signals.raise_if_received()
        rows = [(one.obs[one.running], one.indices[one.running], one.firsts[one.running]) for one in groups]
        obs, indices, firsts = map(np.concatenate, zip(*rows, strict=True))
        yield len(indices)
        masks = _masks(groups)
        with nullcontext() if groups[0].lengths.max() % _CHECK_EVERY else finite_outputs():
            actions = act(policy, torch.from_numpy(obs).to(device), indices, firsts, masks)
        if show:
            show(first.envs)
        if watch and first.running[0]:
            watch(first.envs, obs[0], actions[0], first.returns[0])
        for group in groups:
            group.step(actions[np.isin(indices, group.indices)])


def _masks(groups: list["_Episodes"]) -> np.ndarray | None:
    """The legal actions of the running episodes. In one that gives no mask at this step, all are legal."""
    given = [group.masks for group in groups if group.masks is not None]
    if not given:
        return None
    all_legal = np.ones_like(given[0])
    return np.concatenate([(all_legal if one.masks is None else one.masks)[one.running] for one in groups])


class _Episodes:
    """The first whole episode of each environment in a vector environment."""

    def __init__(self, envs: Any, seeds: list[int], first_index: int, suite: ids.Suite) -> None:
        count = len(seeds)
        self.envs, self.suite = envs, suite
        self.indices = first_index + np.arange(count)  # among the round's episodes
        self.obs, infos = envs.reset(seed=seeds)
        self.masks = action_masks(infos)
        self.levels = list(map(int, infos.get("level_seed", ())))
        self.actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
        self.returns, self.lengths = np.zeros(count), np.zeros(count, int)
        self.running, self.firsts, self.cut = np.ones(count, bool), np.ones(count, bool), np.zeros(count, bool)

    def step(self, actions: np.ndarray) -> None:
        """`actions` are for the running episodes. The other environments repeat their last, and are ignored."""
        self.actions[self.running] = actions
        self.obs, rewards, terminations, truncations, infos = self.envs.step(self.actions)
        self.firsts, self.masks = terminations | truncations, action_masks(infos)
        self.returns += self.running * rewards
        self.lengths += self.running
        over = self.firsts & (not self.suite.has_lives)  # a lost life does not end the episode
        for i, score, _ in reversed(episode_reports(infos)):  # a report has the raw score, whatever the rewards were
            if self.running[i]:
                self.returns[i], over[i] = score, True
        too_long = ~over & (self.lengths >= self.suite.max_steps)
        self.cut |= self.running & ((over & truncations) | too_long)
        self.running &= ~(over | too_long)
