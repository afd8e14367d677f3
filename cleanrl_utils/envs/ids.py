"""What an `--env-id` means."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from cleanrl_utils.errors import UsageError

PROCGEN_MODES = {
    "bigfish": (),
    "bossfight": (),
    "caveflyer": ("memory", "exploration"),
    "chaser": ("extreme",),
    "climber": ("exploration",),
    "coinrun": ("exploration",),
    "dodgeball": ("extreme", "memory"),
    "fruitbot": (),
    "heist": ("memory", "exploration"),
    "jumper": ("memory", "exploration"),
    "leaper": ("extreme", "exploration"),
    "maze": ("memory", "exploration"),
    "miner": ("memory",),
    "ninja": ("exploration",),
    "plunder": (),
    "starpilot": ("extreme",),
}
"""Each game's modes beyond easy and hard."""


class AtariGame(NamedTuple):
    rom: str  # as in space_invaders
    sticky_actions: float

    @property
    def name(self) -> str:
        return self.rom.title().replace("_", "")


@functools.cache
def _atari_roms() -> dict[str, str]:
    import ale_py  # noqa: F401  (registers the games)
    import gymnasium as gym

    roms = [spec.kwargs["game"] for name, spec in gym.registry.items() if re.fullmatch(r"ALE/\w+-v5", name)]
    return {rom.replace("_", ""): rom for rom in roms}


def _nearest(name: str, names: Iterable[str], otherwise: str) -> str:
    by_lower_case = {known.lower(): known for known in names}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"did you mean {by_lower_case[close[0]]}?" if close else otherwise


def _split_atari(env_id: str) -> tuple[str, str]:
    """The game without underscores, and the form of the id with * in its place; both in lower case."""
    match = re.fullmatch(r"(ale/)?(.*?)((?:noframeskip|deterministic)?(?:-v\d+)?)", env_id.lower(), re.DOTALL)
    assert match
    return match[2].replace("_", ""), f"{match[1] or ''}*{match[3]}"


def _procgen_name(env_id: str) -> str:
    return re.sub(r"^(?:procgen:)?procgen-(\w+)-v0$", r"\1", env_id.lower())


def atari_game(env_id: str) -> AtariGame:
    key, form = _split_atari(env_id)
    roms = _atari_roms()
    if key not in roms:
        if _procgen_name(env_id) in PROCGEN_MODES:
            raise UsageError(f"--env-id {env_id} is a Procgen game; use ppo_procgen.py")
        hint = _nearest(key, (AtariGame(rom, 0).name for rom in roms.values()), "try one such as Breakout or Pong")
        raise UsageError(f"--env-id {env_id!r} is not an Atari game; {hint}")
    sticky = {"*": 0.0, "*noframeskip-v4": 0.0, "*noframeskip-v0": 0.25, "ale/*-v5": 0.25}
    if form not in sticky:
        name = AtariGame(roms[key], 0).name
        raise UsageError(
            f"--env-id {env_id} is ambiguous: use {name}NoFrameskip-v4 for no sticky actions, "
            f"or ALE/{name}-v5 for sticky actions (0.25)"
        )
    return AtariGame(roms[key], sticky[form])


def procgen_game(env_id: str) -> str:
    name = _procgen_name(env_id)
    if name in PROCGEN_MODES:
        return name
    if _split_atari(env_id)[0] in _atari_roms():
        raise UsageError(f"--env-id {env_id} is an Atari game; use dqn_atari.py")
    hint = _nearest(name, PROCGEN_MODES, f"the games are {', '.join(PROCGEN_MODES)}")
    raise UsageError(f"--env-id {env_id!r} is not a Procgen game; {hint}")


def game_name(algorithm: str, env_id: str) -> str:
    """One name for all the ids of a game."""
    return atari_game(env_id).rom if algorithm == "dqn" else procgen_game(env_id)
