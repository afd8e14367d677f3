"""Published learning curves, and the protocols that they were trained under.

`procgen_ppo_curves.csv` is reduced from the easy-mode logs of openai/train-procgen (MIT licence), and
`atari_dopamine_curves.csv` from `baselines/atari/data` of google/dopamine (Apache License 2.0).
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
    training: dict[str, Points]  # by game, without underscores
    held_out: dict[str, Points]


class Source(NamedTuple):
    suite: _suites.Suite
    name: str
    credit: str
    protocol: dict[str, Any]
    agents: list[Agent]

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
    ]
