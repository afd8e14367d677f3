"""Refusing, before training, the edits that would otherwise give a wrong result without a word."""

import copy
import inspect
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import _script, config
from cleanrl_utils.accelerate import _trace
from cleanrl_utils.envs import _suites
from cleanrl_utils.errors import Stopped, UsageError, require
from cleanrl_utils.evals import _loop, playing
from cleanrl_utils.ring import Ring
from cleanrl_utils.run._parts import is_restorable, layers, statistics_in
from cleanrl_utils.storage import _state
from cleanrl_utils.system._console import first_line

GAMES = 7  # in a trial of the policy
REWARDS_ONLY = (
    gym.vector.VectorRewardWrapper,
    gym.wrappers.vector.NormalizeReward,
    gym.wrappers.vector.RecordEpisodeStatistics,
)


def require_fit_flags(args: Any) -> None:
    _script.require_flags(args)
    require(args.resume is None, "--resume would be ignored; begin train with `args = config.with_saved_flags(args)`")
    restored = _script.typed_flags(type(args), config.plain_flags(args))
    for name, value in restored.items():
        given = getattr(args, name)
        require(
            type(given) is type(value) or isinstance(given, list | tuple | np.generic) or name in config.FREE_FLAGS,
            f"{config.flag(name)} is a {type(given).__name__}, which a resume would read back as text; "
            "use numbers, text, paths, enums, or tuples of those",
        )


def require_fit_games(envs: Any, count: int) -> None:
    require(
        isinstance(envs, gym.vector.VectorEnv) and envs.num_envs == count,
        "make_envs must return a Gymnasium vector environment with one game per seed",
    )
    require(
        envs.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.SAME_STEP,
        "make_envs must give games that reset in the same step, or each reset would pass for a transition; "
        "pass autoreset_mode=gym.vector.AutoresetMode.SAME_STEP",
    )
    wrappers = [layer for env in (envs, *getattr(envs.unwrapped, "envs", [])[:1]) for layer in layers(env)]
    require(
        not any("obs_rms" in vars(layer) for layer in wrappers),
        "NormalizeObservation's statistics would be missing from the model, so evaluation would see other inputs; "
        "keep them in buffers of the network",
    )


def network_first(parts: dict[str, Any], network: nn.Module | None, shapes: Any) -> dict[str, Any]:
    """`parts` in the order of a checkpoint, once it is sure that `enjoy` can build the network again."""
    name = next((name for name, part in parts.items() if getattr(part, "_orig_mod", part) is network), None)
    require(name, "pass run.start the network that run.make_network gave, which is the one that is saved and played")
    require(
        shapes_of(parts[str(name)]) == shapes,
        f"{name} was changed after make_network, so its model could not be loaded again; make the change there",
    )
    return {str(name): parts[str(name)]} | parts


def shapes_of(network: nn.Module) -> dict[str, Any]:
    return {name.replace("_orig_mod.", ""): getattr(value, "shape", 0) for name, value in network.state_dict().items()}


def require_restorable(parts: dict[str, Any]) -> None:
    for name, part in parts.items():
        require(
            is_restorable(part),
            f"run.start cannot restore {name}, a {type(part).__name__}, in place; "
            "pass a tensor, an array, or an object with state_dict and load_state_dict",
        )


def oversight(variables: Mapping[str, Any], parts: dict[str, Any], envs: Any) -> str:
    """The first of the training function's variables that a resume or an evaluation would lack, in words."""
    leaves = [leaf for _, leaf in _state.leaves(_state.live(parts))]
    memories = {_trace.memory(leaf) for leaf in leaves if isinstance(leaf, Tensor)}
    held = [
        *parts.values(),
        *leaves,
        *(item for part in parts.values() for item in getattr(part, "__dict__", {}).values()),
    ]
    identities = {id(leaf) for _, leaf in _state.leaves(held)} | set(map(id, held))

    def is_lost(value: Any) -> bool:
        if isinstance(value, nn.Module):
            return any(_trace.memory(x) not in memories for x in value.state_dict().values() if isinstance(x, Tensor))
        if isinstance(value, Tensor):
            return value.requires_grad and value.is_leaf and _trace.memory(value) not in memories
        has_state = hasattr(type(value), "state_dict") or isinstance(value, Ring) or _state.is_statistics(value)
        return has_state and id(value) not in identities

    for name, variable in variables.items():
        is_short = isinstance(variable, list | tuple | dict) and len(variable) <= 100
        for value in (_state.children(variable) or {}).values() if is_short else [variable]:
            if is_lost(value):
                return f"`{name}` has state that a resume would lose; pass it to run.start"
        if any(map(is_lost, statistics_in([variable]).values())):
            return f"`{name}` has running statistics that a resume would lose; add its wrapper in make_envs"
        if isinstance(variable, gym.vector.VectorWrapper) and any(layer is envs for layer in layers(variable)):
            for layer in layers(variable):
                if layer is envs:
                    break
                if not isinstance(layer, REWARDS_ONLY):
                    return f"evaluation would play without {type(layer).__name__}; add it in make_envs"
    for name, part in parts.items():
        groups = part.param_groups if isinstance(part, torch.optim.Optimizer) else []
        if any(is_lost(parameter) for group in groups for parameter in group["params"]):
            return f"`{name}` trains parameters that a resume would lose; pass their module to run.start"
    return ""


def require_playable(script: Any, args: Any, network: nn.Module, envs: Any) -> None:
    """Try the policy, and a few steps of the evaluation if there is to be one."""
    try:
        _try_policy(script, args, network, envs.single_observation_space)
        if args.save_model or args.eval_every:
            brief = copy.copy(args)
            vars(brief)["eval_episodes"] = 1
            _loop.play(script, brief, network, suite=_suites.identify(args.env_id)[0]._replace(max_steps=2))
    except Stopped:  # the first checkpoint will see it
        return
    except UsageError:
        raise
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(script.path.name)
        ]
        where = f" in {frames[-1].name}, line {frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"this agent could not be evaluated: {type(error).__name__}{where}: {first_line(error)}\n"
            "make_policy must act for any number of games, and keep any memory itself; see docs/architecture.md."
        ) from None


class _Reads(_trace.Observer):
    def __init__(self) -> None:
        super().__init__()
        self.memories: set[int] = set()

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.memories.update(_trace.memory(value) for value in _trace.flat(args) if isinstance(value, Tensor))
        return super().see(operator, args, kwargs)


def _try_policy(script: Any, args: Any, network: nn.Module, space: Any) -> None:
    games, given = np.arange(GAMES), set[str]()
    signature = inspect.signature(network.forward)

    def note(_: nn.Module, positional: Any, named: Any) -> None:
        given.update(
            name for name, value in signature.bind(*positional, **named).arguments.items() if value is not None
        )

    with playing(network) as device, network.register_forward_pre_hook(note, with_kwargs=True):
        obs = torch.from_numpy(np.zeros((GAMES, *space.shape), space.dtype)).to(device)
        policy = script.make_policy(_loop.for_evaluation(args), network, games.tolist())
        before = {name: (tensor, tensor._version) for name, tensor in _held_per_game(network).items()}
        with torch.compiler.set_stance("force_eager"):
            _loop.act(policy, obs, games, np.ones(GAMES, bool))
        held = _held_per_game(network)
        with (reads := _Reads()).observing():
            _loop.act(policy, obs, games, np.zeros(GAMES, bool))
        for name, tensor in held.items():
            old, version = before.get(name, (None, 0))
            require(
                (old is tensor and version == tensor._version) or _trace.memory(tensor) not in reads.memories,
                f"the network carries `{name}` from one step to the next, which evaluation's games would mix up; "
                "pass it through forward, and keep it per game in make_policy",
            )
        with torch.compiler.set_stance("force_eager"):
            _loop.act(policy, obs[1:3], games[1:3], np.zeros(2, bool))

    is_recurrent = any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in network.modules())
    for name, parameter in signature.parameters.items() if given else ():
        require(
            name in given
            or parameter.default is not None
            or not (is_recurrent or re.search("state|hidden|memory", name)),
            f"make_policy never passes `{name}` to the network, so it would be evaluated without its memory; "
            "keep that per game in make_policy",
        )


def _held_per_game(network: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): leaf
        for prefix, module in network.named_modules()
        for name, value in (*vars(module).items(), *module._buffers.items())
        if name not in ("_parameters", "_buffers")
        for _, leaf in _state.leaves(value)
        if isinstance(leaf, Tensor) and GAMES in leaf.shape[:2]
    }
