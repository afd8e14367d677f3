"""Published reference scores, and the suites of games that they cover.

`atari_human_random.csv` is from google-deepmind/dqn_zoo, atari_data.py; `atari-5` is the subset of Aitchison, Sweetser
and Hutter (arXiv:2210.02019). `procgen_score_ranges.csv` is from openai/train-procgen, constants.py. Some papers use an
easy-mode minimum of 3 for jumper and leaper.
"""

import csv
from pathlib import Path

from cleanrl_utils.envs import ids
from cleanrl_utils.envs.ids import AtariGame


def read_rows(name: str) -> list[list[str]]:
    """The rows of a table beside this file, without its header."""
    return list(csv.reader(Path(__file__).with_name(name).read_text().splitlines()))[1:]


ATARI: dict[str, tuple[float, float]] = {}  # random, human
PROCGEN: dict[str, dict[str, tuple[float, float]]] = {}  # by mode: minimum, maximum
SUITES: dict[str, list[str]] = {}

for game, low, high, members in read_rows("atari_human_random.csv"):
    ATARI[game] = float(low), float(high)
    for suite in members.split():
        SUITES.setdefault(suite, []).append(f"{AtariGame(game, 0).name}NoFrameskip-v4")
        SUITES.setdefault(f"{suite}-sticky", []).append(f"ALE/{AtariGame(game, 0).name}-v5")
for game, mode, low, high in read_rows("procgen_score_ranges.csv"):
    PROCGEN.setdefault(game, {})[mode] = float(low), float(high)
SUITES["procgen-16"] = list(PROCGEN)
SUITES["mujoco-5"] = [f"{name}-v4" for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid")]


def bounds(env_id: str, distribution_mode: str) -> tuple[float, float] | None:
    """The scores that normalise to 0 and 1: random and human play on Atari, the range on Procgen."""
    suite, game = ids.identify(env_id)
    return ATARI.get(game) if suite is ids.ATARI else PROCGEN.get(game, {}).get(distribution_mode)


def normalized(score: float, env_id: str, distribution_mode: str = "easy") -> float | None:
    """None where no reference scores are published."""
    found = bounds(env_id, distribution_mode)
    return (score - found[0]) / (found[1] - found[0]) if found else None
