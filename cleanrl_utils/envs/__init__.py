"""The games, as Gymnasium environments that reset in the same step and report whole episodes."""

from typing import Any


def finished_episodes(infos: dict[str, Any]) -> list[tuple[float, int]]:
    """The return and length of each episode that a vector step finished."""
    return [(score, length) for _, score, length in _reports(infos)]


def _reports(infos: dict[str, Any]) -> list[tuple[int, float, int]]:
    """The same, each after the index of its game."""
    return [
        (game, float(source["episode"]["r"][game]), int(source["episode"]["l"][game]))
        for source in (infos.get("final_info", {}), infos)
        if "episode" in source
        for game in source["_episode"].nonzero()[0].tolist()
    ]
