"""The games, as Gymnasium environments that reset in the same step and report whole episodes."""

from typing import Any


def finished_episodes(infos: dict[str, Any]) -> list[tuple[float, int]]:
    """The return and length of each episode that a vector step finished."""
    return [
        (float(score), int(length))
        for source in (infos.get("final_info", {}), infos)
        if "episode" in source
        for score, length, ended in zip(source["episode"]["r"], source["episode"]["l"], source["_episode"], strict=True)
        if ended
    ]
