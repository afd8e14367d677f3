"""Published results, and the protocols that they were trained under.

`procgen_ppo_curves.csv` is reduced from the easy-mode logs of openai/train-procgen (MIT licence), and
`atari_dopamine_curves.csv` from `baselines/atari/data` of google/dopamine (Apache License 2.0).
`atari_100k_runs.csv` has the runs of Agarwal et al. (2021, arXiv:2108.13264), by way of RLE-Foundation/rllte (MIT
licence), and `atari_100k_der_paper.csv` the means of van Hasselt et al. (2019, arXiv:1906.05243), as tabled in
mila-iqia/spr.
"""

import csv
import functools
from collections import defaultdict
from importlib import resources
from typing import Any, NamedTuple

from cleanrl_utils.envs import _suites

Points = dict[int, list[float]]  # by step: a return per run, or only their mean


class Agent(NamedTuple):
    name: str
    training: dict[str, Points]  # by game, without underscores; or the evaluations, if its source has those
    held_out: dict[str, Points]


class Source(NamedTuple):
    suite: _suites.Suite
    name: str
    credit: str
    protocol: dict[str, Any]
    agents: list[Agent]
    is_evaluation: bool = False  # final evaluations, in place of training returns

    @property
    def steps(self) -> list[int]:
        return list(next(iter(self.agents[0].training.values())))

    def window(self, steps: int) -> int:
        """How many steps the figure at `steps` covers."""
        return 250_000 if self.suite is _suites.ATARI else min(max(steps // 10, 100_000), 1_000_000)


def points(curves: dict[str, Points], game: str) -> Points:
    return curves.get(game.replace("_", ""), {})


def _rows(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader(resources.files(__package__).joinpath(name).read_text().splitlines()))


def _atari_100k() -> Source:
    paper = {row["game"].lower(): {100_000: [float(row["score"])]} for row in _rows("atari_100k_der_paper.csv")}
    agents: dict[str, dict[str, Points]] = defaultdict(dict, {"DER's paper": paper})
    for row in _rows("atari_100k_runs.csv"):
        agent, game, *runs = row.values()
        agents[agent][game.lower()] = {100_000: [float(score) for score in runs]}
    credit = (
        "DER's paper has a mean for each game (van Hasselt et al. 2019, arXiv:1906.05243), and its IQM is of those. "
        "The others are from Agarwal et al. 2021 (arXiv:2108.13264), by way of RLE-Foundation/rllte (MIT licence)"
    )
    rules = {"sticky_actions": 0.0, "episodic_life": True, "clip_rewards": True, "fire_reset": False, "noop_max": 30}
    rules |= {"full_action_space": False, "max_episode_frames": 108_000, "eval_epsilon": 0.001}
    return Source(_suites.ATARI, "Atari-100k", credit, rules, [Agent(*one, {}) for one in agents.items()], True)


@functools.cache
def sources() -> list[Source]:
    procgen: dict[str, dict[str, Points]] = defaultdict(lambda: defaultdict(dict))
    for row in _rows("procgen_ppo_curves.csv"):
        procgen[row["setting"]][row["game"]][int(row["steps"])] = [float(row[f"run{run}"]) for run in range(3)]
    atari: dict[str, dict[str, Points]] = defaultdict(dict)
    for row in _rows("atari_dopamine_curves.csv"):
        atari[row["agent"]][row["game"]] = {int(key): [float(value)] for key, value in row.items() if key.isdecimal()}

    openai = "Three runs of PPO from openai/train-procgen (MIT licence), each a running mean of 100 episodes"
    dopamine = (
        "Means of five runs from google/dopamine (Apache License 2.0), whose files do not say whether they are "
        "training or evaluation returns"
    )
    all_levels = Agent("OpenAI PPO, easy", procgen["all_levels"], {})
    few_levels = Agent("OpenAI PPO, 200 easy levels", procgen["200_levels_train"], procgen["200_levels_test"])
    rules = {"sticky_actions": 0.25, "episodic_life": False, "clip_rewards": True, "fire_reset": False}
    rules |= {"noop_max": 0, "full_action_space": False, "max_episode_frames": 108_000}
    agents = [Agent(f"Dopamine {name}", curves, {}) for name, curves in atari.items()]
    return [
        Source(_suites.PROCGEN, "OpenAI", openai, {"distribution_mode": "easy", "num_levels": 0}, [all_levels]),
        Source(_suites.PROCGEN, "OpenAI", openai, {"distribution_mode": "easy", "num_levels": 200}, [few_levels]),
        Source(_suites.ATARI, "Dopamine", dopamine, rules, agents),
        _atari_100k(),
    ]
