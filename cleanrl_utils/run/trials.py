"""Trials of a script's environments and policy before training, for edits that would silently give a wrong result."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import seeding
from cleanrl_utils.envs import unwrap
from cleanrl_utils.errors import Diverged, require
from cleanrl_utils.evals import act, finite_outputs, playing
from cleanrl_utils.storage import serialization

_LIBRARIES = ("gymnasium.", "stable_baselines3.", "cleanrl_utils.")
_IN_EVERY_WRAPPER = {*vars(gym.Wrapper(gym.Env())), *vars(gym.vector.VectorWrapper(gym.vector.VectorEnv()))}


def check_envs(envs: Any, count: int) -> None:
    require(
        isinstance(envs, gym.vector.VectorEnv) and envs.num_envs == count,
        "make_envs must return a Gymnasium vector environment with one environment per seed",
    )
    require(
        envs.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.SAME_STEP,
        "make_envs must give environments that reset in the same step, or each reset would pass for a transition; "
        "pass autoreset_mode=gym.vector.AutoresetMode.SAME_STEP",
    )


def may_learn(envs: Any) -> bool:
    """Whether `wrapper_probe` has to look at these. An asynchronous one hides its wrappers in other processes."""
    return isinstance(envs.unwrapped, gym.vector.AsyncVectorEnv) or any(map(may_keep_statistics, unwrap(envs)))


def may_keep_statistics(layer: Any) -> bool:
    """It has a `RunningMeanStd`, or is a wrapper with code of the user's and a place to keep a number."""
    own = [value for name, value in vars(layer).items() if name not in _IN_EVERY_WRAPPER]
    if any(map(serialization.is_statistics, own)) or type(layer) is gym.wrappers.TransformObservation:
        return True
    if layer is layer.unwrapped or type(layer).__module__.startswith(_LIBRARIES):
        return False
    return isinstance(layer, gym.ObservationWrapper) or not all(isinstance(value, list) for value in own)


def check_policy(script: Any, args: Any, network: nn.Module, envs: Any) -> Callable[[nn.Module], None] | None:
    """Refuse a recurrent agent whose memory would be mixed up or missing in evaluation.

    Returns a later check that the outputs are still finite, or None if they never were on random observations.
    """
    trial = Trial(script, args, envs)
    _require_no_memory_in_the_network(trial, network)
    _require_memory_to_be_passed(trial, network)
    with suppress(Diverged):
        trial.require_finite(network)
        return trial.require_finite
    return None


def _require_no_memory_in_the_network(trial: "Trial", network: nn.Module) -> None:
    """Rows drop out of an evaluation's batch as episodes end, which only `make_policy` is told."""
    trial.outputs(network, [3])
    of_three, undisturbed = trial.held, trial.outputs(network, [2, 2])
    for name, tensor in trial.held.items():
        if tensor.shape != of_three.get(name, tensor).shape:  # it has a row for each environment
            require(
                trial.outputs(network, [2, 2], disturb=name) == undisturbed,
                f"the network carries `{name}` from one step to the next, which evaluation would mix up between "
                "episodes; pass it through forward, and keep it for each environment in make_policy",
            )


def _require_memory_to_be_passed(trial: "Trial", network: nn.Module) -> None:
    """An optional argument that the policy never gives is a memory if the network takes its own last result for it."""
    calls, signature = [], inspect.signature(network.forward)
    with network.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        trial.outputs(network, [3, 2])
    if not calls or not isinstance(calls[-1][-1], tuple):
        return
    positional, named, results = calls[-1]
    given = signature.bind(*positional, **named).arguments

    def first_result(**more: Any) -> Tensor:
        with playing(network) as device:
            seeding.seed_everything(0, device)
            return network(**given | more)[0]

    for name, parameter in signature.parameters.items():
        if parameter.default is None and given.get(name) is None:
            is_memory = False
            with suppress(Exception):  # it takes no such thing
                plain, fed = first_result(), first_result(**{name: results[-1]})
                is_memory = (fed.shape, fed.dtype) == (plain.shape, plain.dtype) and not torch.equal(fed, plain)
            require(
                not is_memory,
                f"make_policy never passes `{name}` to the network, so it would be evaluated without its memory; "
                "keep that for each environment in make_policy",
            )


class Trial:
    """A few steps of the script's policy on seeded random observations, which leave no trace."""

    def __init__(self, script: Any, args: Any, envs: Any) -> None:
        self._script, self._args = script, args
        self._space = copy.deepcopy(envs.single_observation_space)
        self.held: dict[str, Tensor] = {}  # the tensors on the network after the first step, other than parameters

    def outputs(self, network: nn.Module, batch_sizes: list[int], disturb: str = "") -> list[bytes]:
        """All that the layers compute in a step with each batch size. `disturb` names a held tensor to change."""
        outputs: list[bytes] = []

        def note(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.extend(tensor.float().cpu().numpy().tobytes() for tensor in _tensors(output))

        with (
            playing(network) as device,
            nn.modules.module.register_module_forward_hook(note),
            torch.compiler.set_stance("force_eager"),
        ):
            seeding.seed_everything(0, device)
            self._space.seed(0)
            policy = self._script.make_policy(self._args, network, list(range(batch_sizes[0])))
            for step, size in enumerate(batch_sizes):
                obs = np.array([self._space.sample() for _ in range(size)])
                if obs.dtype.kind == "f":
                    obs = obs.clip(-1, 1)  # its bounds may be the largest floats
                act(policy, torch.from_numpy(obs).to(device), np.arange(size), np.full(size, step == 0))
                if step == 0:
                    self.held = _held(network)
                    if disturb:
                        self.held[disturb].add_(1)
        return outputs

    def require_finite(self, network: nn.Module) -> None:
        with finite_outputs():
            self.outputs(network, [2])


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in serialization.leaves(value) if isinstance(leaf, Tensor)]


def _held(network: nn.Module) -> dict[str, Tensor]:
    held = dict(network.named_buffers())
    for prefix, module in network.named_modules():
        for name, value in vars(module).items():
            if name not in ("_parameters", "_buffers"):
                held |= {f"{prefix}.{name}".lstrip("."): tensor for tensor in _tensors(value)}
    return held
