"""The one evaluation loop. A script's `make_envs` gives the games, and its `make_policy` the actions."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from cleanrl_utils import seeding
from cleanrl_utils.envs import episode_reports, guard, procgen, recorded, suites
from cleanrl_utils.envs.pool import PoolEnv
from cleanrl_utils.errors import require
from cleanrl_utils.evals import Evaluation, act, finite_outputs, playing
from cleanrl_utils.system import signals
from cleanrl_utils.system.console import say

_CHECK_EVERY = 64  # steps, since a check waits for each layer
_LINE_SECONDS = 30  # between lines of progress
Show = Callable[[Any], None]
Watch = Callable[[Any, np.ndarray, np.ndarray, float], None]  # the games, observations, actions and the last raw reward


def evaluate(script: Any, args: Any, network: nn.Module, video_name: str | None = None) -> Evaluation:
    """Play the training levels and, if they are limited, levels outside them."""
    evaluation = play(script, args, network, video_name)
    if unseen := on_held_out_levels(args):
        evaluation.held_out = play(script, unseen, network)
    return evaluation


def try_out(script: Any, args: Any, network: nn.Module) -> None:
    """A few steps of one game."""
    play(script, _with(args, eval_episodes=1), network, suite=suites.of(args)._replace(max_steps=2))


def _with(args: Any, **flags: Any) -> Any:
    other = copy.copy(args)
    vars(other).update(flags)
    return other


def on_held_out_levels(args: Any) -> Any:
    """None where training has all the levels."""
    if not (getattr(args, "num_levels", 0) and hasattr(args, "start_level")):
        return None
    count, first = procgen.held_out(args.num_levels, args.start_level)
    return _with(args, num_levels=count, start_level=first)


def play(
    script: Any,
    args: Any,
    network: nn.Module,
    video_name: str | None = None,
    show: Show | None = None,
    suite: suites.Suite | None = None,
    watch: Watch | None = None,
) -> Evaluation:
    """Play `args.eval_episodes` games. With `show`, they are played one by one and it is given every screen.

    `watch` sees each decision in the first game.
    """
    require(args.eval_episodes >= 1, f"--eval-episodes must be 1 or more, not {args.eval_episodes}")
    suite, args = suite or suites.of(args), for_evaluation(args)
    seeds = seeding.derive(args.seed, args.eval_episodes, "evaluation")
    evaluation, at_once = Evaluation(limit=suite.limit), 1 if show else suite.games_at_once
    last_line = time.monotonic()
    for first in range(0, len(seeds), at_once):
        own_seeds, tables = seeds[first : first + at_once], []
        with playing(network) as device, ExitStack() as stack:
            seeding.seed_everything(own_seeds[0], device)  # for a network or wrapper that uses the global generators
            for start in range(0, len(own_seeds), suite.games_per_env):
                table_seeds = own_seeds[start : start + suite.games_per_env]
                envs = script.make_envs(args, table_seeds)
                if video_name is not None and first == start == 0:
                    envs = recorded(envs, video_name or ".")
                    envs.episodes = 1
                tables.append(_Table(guard.guarded(guard.closing(envs, stack), args.env_id), table_seeds, start, suite))
            policy = script.make_policy(args, network, own_seeds)
            for step, going in enumerate(_play_out(tables, policy, device, show, None if first else watch)):
                if time.monotonic() - last_line >= _LINE_SECONDS:
                    last_line, over = time.monotonic(), first + len(own_seeds) - going
                    say(f"evaluating: {over} of {len(seeds)} games over, {going} at step {step:,}")
        for table in tables:
            evaluation.add(list(zip(table.returns.tolist(), table.lengths.tolist(), table.cut.tolist(), strict=True)))
            evaluation.levels += table.levels
    return evaluation


def for_evaluation(args: Any) -> Any:
    """Atari is evaluated on the wrappers that published scores use."""
    on_envpool = getattr(args, "env_backend", None) == "envpool" and suites.identify(args.env_id)[0] is suites.ATARI
    return _with(args, env_backend="gymnasium") if on_envpool else args


def _play_out(
    tables: list["_Table"], policy: Any, device: torch.device, show: Show | None, watch: Watch | None
) -> Iterator[int]:
    """Before each step, gives the number of games that are still going."""
    first, score = tables[0], 0.0
    while tables := [table for table in tables if table.going.any()]:
        signals.raise_if_received()
        if show:
            show(tables[0].envs.render()[0])
        rows = [(table.obs[table.going], table.games[table.going], table.firsts[table.going]) for table in tables]
        obs, games, firsts = map(np.concatenate, zip(*rows, strict=True))
        yield len(games)
        with finite_outputs() if tables[0].lengths.max() % _CHECK_EVERY == 0 else nullcontext():
            actions = act(policy, torch.from_numpy(obs).to(device), games, firsts)
        if watch and first.going[0]:
            earlier, score = score, first.score()
            watch(first.envs, obs, actions, score - earlier)
        for table in tables:
            table.step(actions[np.isin(games, table.games)])


class _Table:
    """A vector environment, of which each game's first whole episode counts."""

    def __init__(self, envs: Any, seeds: list[int], first_game: int, suite: suites.Suite) -> None:
        count = len(seeds)
        require(envs.num_envs == count, f"make_envs gave {envs.num_envs} games for {count} seeds; make one per seed")
        self.envs, self.suite, self.games = envs, suite, first_game + np.arange(count)
        self.obs, infos = envs.reset(seed=seeds)
        self.levels = [int(level) for level in infos.get("level_seed", ())]
        self.actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
        self.returns, self.lengths = np.zeros(count), np.zeros(count, int)
        self.going, self.firsts, self.cut = np.ones(count, bool), np.ones(count, bool), np.zeros(count, bool)

    def score(self) -> float:
        """The first game's so far, before any wrapper clipped or scaled its rewards."""
        games = self.envs.unwrapped
        if hasattr(games, "envs") and games.envs[0].has_wrapper_attr("episode_returns"):
            return float(games.envs[0].get_wrapper_attr("episode_returns"))
        return float((games if isinstance(games, PoolEnv) else self).returns[0])

    def step(self, actions: np.ndarray) -> None:
        self.actions[self.going] = actions
        self.obs, rewards, terminations, truncations, infos = self.envs.step(self.actions)
        self.firsts = terminations | truncations
        self.returns += self.going * rewards
        self.lengths += self.going
        over = self.firsts & (not self.suite.has_lives)
        for game, score, _ in reversed(episode_reports(infos)):  # a report has the raw score, whatever the rewards were
            if self.going[game]:
                self.returns[game], over[game] = score, True
        is_endless = ~over & (self.lengths >= self.suite.max_steps)
        self.cut |= self.going & ((over & truncations) | is_endless)
        self.going &= ~(over | is_endless)
