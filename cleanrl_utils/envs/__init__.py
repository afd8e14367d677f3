"""The games, as Gymnasium environments that reset in the same step and report whole episodes."""

from typing import Any

from cleanrl_utils.errors import require


def finished_episodes(infos: dict[str, Any]) -> list[tuple[float, int]]:
    """The return and length of each episode that a vector step finished."""
    return [(score, length) for _, score, length in episode_reports(infos)]


def episode_reports(infos: dict[str, Any]) -> list[tuple[int, float, int]]:
    """The same, each after the index of its game."""
    return [
        (game, float(source["episode"]["r"][game]), int(source["episode"]["l"][game]))
        for source in (infos.get("final_info", {}), infos)
        if "episode" in source
        for game in source["_episode"].nonzero()[0].tolist()
    ]


def recorded(envs: Any, video_name: str | None) -> Any:
    """A game, or the first of a vector environment, recorded to `videos/{video_name}/`; with no name, as it is."""
    if not video_name:
        return envs
    from cleanrl_utils import video

    require_frames(envs)
    return (video.RecordFirstEnv if hasattr(envs, "num_envs") else video.RecordVideo)(envs, video_name)


def require_frames(envs: Any) -> None:
    require(envs.render_mode, 'this game gives no pictures to record or show; add "rgb_array" to its render_modes')


def seeded(envs: Any, seeds: list[int]) -> Any:
    """`envs`, whose first `reset` takes `seeds` unless it is given others. Their random actions follow those too."""

    plain_reset, unused = envs.reset, [seeds]

    def reset(*, seed: Any = None, **options: Any) -> Any:
        first = unused.pop() if unused else None
        return plain_reset(seed=first if seed is None else seed, **options)

    envs.reset = reset
    envs.action_space.seed(seeds[0])
    envs.single_action_space.seed(seeds[0])
    return envs


def unwrap(env: Any) -> list[Any]:
    """An environment and all that it wraps, from the outside in; the games of a vector environment too."""
    inner = [env.env] if env is not env.unwrapped and "env" in vars(env) else vars(env).get("envs", [])
    return [env, *(layer for each in inner for layer in unwrap(each))]
