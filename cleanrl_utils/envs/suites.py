"""What differs between families of games. A run's suite follows from its `--env-id`."""

from typing import Any, NamedTuple

from cleanrl_utils.envs import ids
from cleanrl_utils.errors import UsageError


class Suite(NamedTuple):
    name: str
    games_at_once: int  # in an evaluation
    games_per_env: int  # 1 where a finished game is too dear to keep stepping
    max_steps: int  # beyond the games' own time limits
    has_lives: bool  # so that the end of a learning episode may not be the end of the game
    scale: str  # how its scores are normalised
    limit: str = "frame cap"  # what cuts a game


MAX_ATARI_STEPS = (108_000 - 30) // 4
ATARI = Suite("Atari", 16, 1, MAX_ATARI_STEPS, True, "human-normalised, with the table of google-deepmind/dqn_zoo")
PROCGEN = Suite("Procgen", 128, 128, 10_000, False, "range-normalised, with the table of openai/train-procgen")
OTHER = Suite("other", 16, 1, 100_000, False, "", "time limit")


def identify(env_id: str) -> tuple[Suite, str]:
    """The suite, and one name for all the ids of the game."""
    if (name := ids.procgen_name(env_id)) in ids.PROCGEN_MODES:
        return PROCGEN, name
    rom = ids.atari_roms().get(ids.split_atari(env_id)[0])
    return (ATARI, rom) if rom else (OTHER, env_id)


def of(args: Any) -> Suite:
    """The suite of a run, with room for games that `--max-episode-frames` lets go on for longer."""
    suite, frames = identify(args.env_id)[0], getattr(args, "max_episode_frames", 0)
    return suite._replace(max_steps=frames // 4) if frames > 108_000 else suite


def rules(env_id: str) -> dict[str, object]:
    """What an id fixes beside the game."""
    if identify(env_id)[0] is not ATARI:
        return {}
    try:
        return {"sticky_actions": ids.atari_game(env_id).sticky_actions}
    except UsageError:  # an ambiguous id, which only a script with games of its own accepts
        return {"sticky_actions": f"as in {ids.split_atari(env_id)[1]}"}


def task(env_id: str) -> object:
    """The same for two spellings of one game under the same rules."""
    return identify(env_id), rules(env_id)
