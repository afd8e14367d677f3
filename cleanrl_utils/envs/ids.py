"""What an `--env-id` means: its suite (Atari, Procgen or other), its game, and any rules that it fixes."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym

from cleanrl_utils.errors import UsageError, require


class Suite(NamedTuple):
    """What differs between families of environments."""

    name: str
    games_at_once: int  # episodes that an evaluation plays in parallel
    games_per_env: int  # episodes in one vector environment: 1 where stepping finished ones would be slow
    max_steps: int  # where an evaluation cuts an episode, whatever its own time limit
    has_lives: bool  # if so, `terminated` may be a lost life and not the end of the episode
    scale: str  # how its scores are normalised
    limit: str  # what its time limit is called
    scripts: str  # which scripts train on it


ATARI = Suite(
    name="Atari",
    games_at_once=16,
    games_per_env=1,
    max_steps=26_992,  # that of `atari.STANDARD`
    has_lives=True,
    scale="human-normalised, with the table of google-deepmind/dqn_zoo",
    limit="frame cap",
    scripts="dqn_atari.py or ppo_atari.py",
)
PROCGEN = Suite(
    name="Procgen",
    games_at_once=128,
    games_per_env=128,
    max_steps=10_000,
    has_lives=False,
    scale="range-normalised, with the table of openai/train-procgen",
    limit="frame cap",
    scripts="ppo_procgen.py",
)
OTHER = Suite(
    name="other",
    games_at_once=16,
    games_per_env=1,
    max_steps=100_000,
    has_lives=False,
    scale="",
    limit="time limit",
    scripts="ppo.py, ppo_continuous_action.py or sac_continuous_action.py",
)

PROCGEN_GAMES = (
    "bigfish",
    "bossfight",
    "caveflyer",
    "chaser",
    "climber",
    "coinrun",
    "dodgeball",
    "fruitbot",
    "heist",
    "jumper",
    "leaper",
    "maze",
    "miner",
    "ninja",
    "plunder",
    "starpilot",
)

# The probability of a sticky action for each form of an Atari id, in lower case and with * for the game.
_STICKY_ACTIONS = {"*": 0.0, "*noframeskip-v4": 0.0, "*noframeskip-v0": 0.25, "ale/*-v5": 0.25}


class AtariGame(NamedTuple):
    rom: str  # as in space_invaders
    sticky_actions: float

    @property
    def name(self) -> str:
        """As in SpaceInvaders."""
        return self.rom.title().replace("_", "")


@functools.cache
def _atari_roms() -> dict[str, str]:
    """Each ROM, by its name without underscores."""
    import ale_py  # noqa: F401 (registers the games)

    roms = [spec.kwargs["game"] for name, spec in gym.registry.items() if re.fullmatch(r"ALE/\w+-v5", name)]
    return {rom.replace("_", ""): rom for rom in roms}


def _split_atari(env_id: str) -> tuple[str, str]:
    """The game and the form of an id: `ALE/SpaceInvaders-v5` gives `spaceinvaders` and `ale/*-v5`."""
    pattern = r"(?s)(?:ale_py:)?(ale/|)(.*?)((?:noframeskip|deterministic)?(?:-v\d+)?)\Z"
    prefix, game, suffix = re.findall(pattern, env_id.lower())[0]
    return game.replace("_", ""), f"{prefix}*{suffix}"


def identify(env_id: str) -> tuple[Suite, str]:
    """The suite, and one name for all the ids of the game."""
    name = re.sub(r"^(?:procgen:)?procgen-(\w+)-v0$", r"\1", env_id.lower())
    if name in PROCGEN_GAMES:
        return PROCGEN, name
    game, form = _split_atari(env_id)
    rom = _atari_roms().get(game)
    if rom and re.fullmatch(r"\*-v(?!5$)\d+", form):  # Blackjack-v1 is no Atari game, though ALE/Blackjack-v5 is
        spec = gym.registry.get(f"{AtariGame(rom, 0).name}{form[1:]}")
        rom = rom if spec and "ale_py" in str(spec.entry_point) else None
    return (ATARI, rom) if rom else (OTHER, env_id)


def of(args: Any) -> Suite:
    """The suite of a run, with room for the longer episodes that `--max-episode-frames` may allow.

    A run with one environment is also evaluated with one at a time, since it may be a robot or a licensed simulator.
    """
    suite, frames = identify(args.env_id)[0], getattr(args, "max_episode_frames", 0)
    if suite is OTHER and getattr(args, "num_envs", 0) == 1:
        return suite._replace(games_at_once=1)
    return suite._replace(max_steps=frames // 4) if frames > 108_000 else suite


def rules(env_id: str) -> dict[str, Any]:
    """What an id fixes beside the game. Only a script with its own `make_env` accepts an ambiguous Atari id."""
    form = _split_atari(env_id)[1]
    return {"sticky_actions": _STICKY_ACTIONS.get(form, f"as in {form}")} if identify(env_id)[0] is ATARI else {}


def task(env_id: str) -> object:
    """A value that is equal for two spellings of one game under the same rules."""
    return identify(env_id), rules(env_id)


def _game_in(suite: Suite, env_id: str, valid_ids: Iterable[str]) -> str:
    """The game of an id that has to be in `suite`. Otherwise the error names the right script, or the nearest id."""
    found, game = identify(env_id)
    if found is suite:
        return game
    problem = f"--env-id {env_id!r} is not in the {suite.name} suite"
    require(found is OTHER, f"{problem}; use {found.scripts}")
    close = difflib.get_close_matches(env_id, valid_ids, n=1)
    advice = f"did you mean {close[0]}?" if close else "ppo.py takes any Gymnasium environment with discrete actions"
    raise UsageError(f"{problem}; {advice}")


def procgen_game(env_id: str) -> str:
    return _game_in(PROCGEN, env_id, PROCGEN_GAMES)


def atari_game(env_id: str) -> AtariGame:
    names = (AtariGame(rom, 0).name for rom in _atari_roms().values())
    valid_ids = (each for name in names for each in (name, f"{name}NoFrameskip-v4", f"ALE/{name}-v5"))
    rom, form = _game_in(ATARI, env_id, valid_ids), _split_atari(env_id)[1]
    name = AtariGame(rom, 0).name
    require(
        form in _STICKY_ACTIONS,
        f"--env-id {env_id} is ambiguous: use {name}NoFrameskip-v4 for no sticky actions, "
        f"or ALE/{name}-v5 for sticky actions (0.25)",
    )
    return AtariGame(rom, _STICKY_ACTIONS[form])
