"""What an `--env-id` means."""

import difflib
import functools
import re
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

# Each form of an Atari id, in lower case: how it is spelled, and its chance of a sticky action.
_FORMS = {
    "*": ("*", 0.0),
    "*noframeskip-v4": ("*NoFrameskip-v4", 0.0),
    "*noframeskip-v0": ("*NoFrameskip-v0", 0.25),
    "ale/*-v5": ("ALE/*-v5", 0.25),
}
_EITHER_FORM = "*NoFrameskip-v4 for no sticky actions, or ALE/*-v5 for sticky actions (0.25)"


class AtariGame(NamedTuple):
    rom: str  # as in space_invaders
    sticky_actions: float

    @property
    def name(self) -> str:
        return self.rom.title().replace("_", "")


@functools.cache
def atari_roms() -> dict[str, str]:
    import ale_py  # noqa: F401  (registers the games)
    import gymnasium as gym

    roms = [spec.kwargs["game"] for name, spec in gym.registry.items() if re.fullmatch(r"ALE/\w+-v5", name)]
    return {rom.replace("_", ""): rom for rom in roms}


def _nearest(name: str, advice: dict[str, str], otherwise: str) -> str:
    """`advice` gives, for each known name in lower case, what to type for it."""
    close = difflib.get_close_matches(name, advice, n=1)
    return f"did you mean {advice[close[0]]}?" if close else otherwise


def split_atari(env_id: str) -> tuple[str, str]:
    """The game without underscores, and the form of the id with * in its place; both in lower case."""
    name = env_id.lower().removeprefix("ale_py:")  # the module that Gymnasium would import
    match = re.fullmatch(r"(ale/)?(.*?)((?:noframeskip|deterministic)?(?:-v\d+)?)", name, re.DOTALL)
    assert match
    return match[2].replace("_", ""), f"{match[1] or ''}*{match[3]}"


def procgen_name(env_id: str) -> str:
    return re.sub(r"^(?:procgen:)?procgen-(\w+)-v0$", r"\1", env_id.lower())


def _refuse_if_foreign(env_id: str, kind: str) -> None:
    import gymnasium as gym

    module, _, name = env_id.rpartition(":")
    if module not in ("", "ale_py", "procgen") or name in gym.registry:
        raise UsageError(f"--env-id {env_id} is not {kind} game; ppo.py plays any Gymnasium game with discrete actions")


def atari_game(env_id: str) -> AtariGame:
    key, form = split_atari(env_id)
    roms = atari_roms()
    if key not in roms:
        if procgen_name(env_id) in PROCGEN_MODES:
            raise UsageError(f"--env-id {env_id} is a Procgen game; use ppo_procgen.py")
        _refuse_if_foreign(env_id, "an Atari")
        # A hint mends the game's name and keeps the rules. Where the id leaves those in doubt, it offers both.
        spelled = _FORMS[form][0] if form in _FORMS and not re.search(r"\W|v\d", key) else _EITHER_FORM
        advice = {known: spelled.replace("*", AtariGame(rom, 0).name) for known, rom in roms.items()}
        hint = _nearest(key, advice, "try one such as Breakout or Pong, or ppo.py for other games")
        raise UsageError(f"--env-id {env_id!r} is not an Atari game; {hint}")
    if form not in _FORMS:
        raise UsageError(
            f"--env-id {env_id} is ambiguous: use {_EITHER_FORM.replace('*', AtariGame(roms[key], 0).name)}"
        )
    return AtariGame(roms[key], _FORMS[form][1])


def procgen_game(env_id: str) -> str:
    name = procgen_name(env_id)
    if name in PROCGEN_MODES:
        return name
    if split_atari(env_id)[0] in atari_roms():
        raise UsageError(f"--env-id {env_id} is an Atari game; use dqn_atari.py or ppo_atari.py")
    _refuse_if_foreign(env_id, "a Procgen")
    advice = {game: game for game in PROCGEN_MODES}
    for game in PROCGEN_MODES:  # EnvPool's ids, such as CoinrunHard-v0, hold the mode too
        modes = ("easy", "hard", "extreme", "memory", "exploration")
        advice |= {game + mode: f"{game} with --distribution-mode {mode}" for mode in modes}
    hint = _nearest(re.sub(r"procgen|-v\d+$|[\W_]", "", name), advice, f"the games are {', '.join(PROCGEN_MODES)}")
    raise UsageError(f"--env-id {env_id!r} is not a Procgen game; {hint}")
