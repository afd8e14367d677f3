"""What it takes to open the runs and models of earlier releases with today's scripts."""

from typing import Any

# A run of ppo.py from before one of these flags existed was trained with this value, which is not its default.
_PPO_FLAGS = {"norm_obs": False, "norm_reward": False, "action_masks": False, "detect_images": False}

# The scripts of release 5925741 had no `make_network`. These names held the code that played a model.
FIRST_NAMES = ("QNetwork", "make_env", "Agent", "make_envs")

# The `script_code.player` hashes of released scripts, whose models today's scripts play. A bare model holds nothing
# else that tells a released network from an edited one with the same tensors, such as tanh in place of ReLU.
OUTDATED_PLAYERS = {  # these scripts are no longer supported, so not even a run's own copy of one is run
    *("63f14b7ef740b757", "93493abe937c441b"),  # 5925741
    *("69202c386667b6ad", "b6dec0fe7e072496", "81406a62a1d07a9b"),  # 66af77f
    *("bd682dc0247cb358", "1344d2d10f5d3fc0", "c9f959a3a6ad9967"),
}
PLAYERS = {
    *OUTDATED_PLAYERS,
    *("07b7a9ab947f9cb9", "0c63ccace7b281aa", "d9e61732e19da462", "7c758f4a9f91ca48"),  # 6ef6d37
    *("f24e88ed4f01d3a9", "5d23a1be6e63a59e", "575857890af7e437"),
}


def training_flags(algorithm: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """Stored flags, with what later ones were in effect. `--grey-first` was off on the gymnasium back end only."""
    former = {"grey_first": False} if flags.get("env_backend") == "gymnasium" else {}
    return former | (_PPO_FLAGS if algorithm == "ppo_gym" else {}) | flags


def playing_flags(algorithm: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The same for evaluation, which is always on the gymnasium back end."""
    return {"grey_first": False} | training_flags(algorithm, flags)


def evaluation_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Before `--eval-deterministic`, every policy was sampled."""
    return {"eval_deterministic": False} | flags


def is_output(config: dict[str, Any], name: str) -> bool:
    """Whether a model or video in a run folder is the run's, and not a user's. The first release kept no list."""
    return "written" not in config or name in config["written"]["outputs"]
