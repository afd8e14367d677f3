"""The agent's state: the parts that a script gives to `run.start`."""

from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import distributed
from cleanrl_utils.envs import unwrap
from cleanrl_utils.errors import Diverged, require
from cleanrl_utils.ring import Ring
from cleanrl_utils.storage import checkpoint, plain_state, serialization

_RESTORED_IN_PLACE = (Tensor, np.ndarray, torch.Generator, np.random.Generator, deque, Ring)
_LEAVE_PLAY_ALONE = (
    gym.vector.VectorRewardWrapper,
    gym.wrappers.vector.NormalizeReward,
    gym.wrappers.vector.RecordEpisodeStatistics,
)


class Parts:
    """Named objects, the model's network first.

    Each is followed by the variable that holds it. After `target = deepcopy(network)` in the loop, the part is the
    new object, as it would be to a `torch.save` there.
    """

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._parts: dict[str, Any] = {}
        self._variables: dict[str, tuple[FrameType, str]] = {}
        self.check_outputs: Callable[[nn.Module], None] | None = None  # raises `Diverged` if they are not finite

    def choose_model(self, network: nn.Module) -> bool:
        """The first network to be made is the model. Returns whether this one is."""
        if self._model is not None:
            return False
        self._model, self._shapes = network, shapes_of(network)
        self._model_as_made = plain_state.read({"network": network})
        return True

    def declare(self, parts: dict[str, Any], caller: FrameType, envs: Any) -> None:
        """Take `parts`, and the running statistics of any wrappers, such as NormalizeReward."""
        models = {name: part for name, part in parts.items() if getattr(part, "_orig_mod", part) is self._model}
        require(
            models, "pass run.start the first network that run.make_network gave, since that one is saved and played"
        )
        self._parts = models | parts | _wrapper_statistics([envs, *caller.f_locals.values()])
        require(
            shapes_of(self.network) == self._shapes,
            "the network was changed after make_network, so its model could not be loaded again; make the change there",
        )
        for name, part in parts.items():
            require(
                _is_restorable(part),
                f"run.start cannot restore {name}, a {type(part).__name__}, in place; "
                "pass a tensor, an array, or an object with state_dict and load_state_dict",
            )
        states = serialization.live(self._parts)
        serialization.encode({"parts": states})  # refuses now what could not be saved later
        self._began_without_nan = [name for name, state in states.items() if not serialization.has_nan(state)]
        self._first_attributes = plain_state.read(self._parts)
        self.follow(caller, envs)

    def follow(self, function: FrameType, envs: Any) -> None:
        """From now on a part is whatever its variable in `function` holds. Refuses state there that is in no part."""
        variables = _variables(function)
        for key, part in self.now().items():
            if names := [name for name, value in variables.items() if value is part]:
                self._variables[key] = function, key if key in names else names[0]
        _require_nothing_forgotten(self._parts, variables)
        _require_no_outer_wrapper(envs, variables)

    def forget_variables(self) -> None:
        """The script's frame refers to the run, and that cycle would keep a replay buffer in memory."""
        self._variables.clear()

    def now(self) -> dict[str, Any]:
        known = set(map(id, self._parts.values()))
        for key, (function, name) in self._variables.items():
            new = _variables(function).get(name)
            only_wraps = isinstance(new, nn.Module) and self._parts[key] in new.children()  # as torch.compile's result
            is_loop_variable = name != key and id(new) in known
            if _is_restorable(new) and not only_wraps and not is_loop_variable:
                self._parts[key] = new
        return self._parts

    @property
    def network(self) -> nn.Module:
        return next(iter(self.now().values()))

    def model_attributes(self) -> dict[str, Any]:
        """The network's plain attributes that differ from what `make_network` gives."""
        return plain_state.changed({"network": self.network}, self._model_as_made)

    def export(self) -> dict[str, Any]:
        return {
            "parts": checkpoint.export(self.now()),
            "numbers": plain_state.changed(self._parts, self._first_attributes),
            "attributes": self.model_attributes(),
        }

    def restore_attributes(self, state: dict[str, Any]) -> None:
        plain_state.restore(self.now(), state.get("numbers", {}))

    def require_equal_on_all_ranks(self) -> None:
        if distributed.size() == 1:
            return
        for name, part in self.now().items():
            if isinstance(part, nn.Module) and (samples := [p.detach().flatten()[:16] for p in part.parameters()]):
                ours, *others = distributed.gather(torch.cat(samples).float().cpu().numpy())
                require(
                    all(np.allclose(ours, theirs, rtol=0, atol=1e-4, equal_nan=True) for theirs in others),
                    f"the ranks have different weights in {name}; call distributed.average_gradients before each step",
                )

    def require_finite(self, exported: dict[str, Any]) -> None:
        """NaN is divergence anywhere. So is infinity in what is learned, but not in a tree or a mask."""
        for name in self._began_without_nan:
            part, state = self._parts[name], exported[name]
            if isinstance(part, nn.Module):
                learned = [state.get(key) for key, _ in part.named_parameters()]
            else:
                learned = state if isinstance(part, torch.optim.Optimizer | nn.Parameter) else []
            if serialization.has_nan(state) or not checkpoint.is_finite(learned):
                raise Diverged(f"{name} is no longer finite")
        self.require_sound_network()

    def require_sound_network(self) -> None:
        """Finite weights can still be so large that the outputs are not."""
        if not checkpoint.is_finite(list(self.network.parameters())):
            raise Diverged("the network is no longer finite")
        if self.check_outputs:
            self.check_outputs(self.network)


def shapes_of(network: nn.Module) -> dict[str, Any]:
    return {name.replace("_orig_mod.", ""): getattr(value, "shape", 0) for name, value in network.state_dict().items()}


def _is_restorable(part: Any) -> bool:
    return hasattr(part, "load_state_dict") or isinstance(part, _RESTORED_IN_PLACE) or serialization.is_statistics(part)


def _wrapper_statistics(values: Iterable[Any]) -> dict[str, Any]:
    """Each `RunningMeanStd` in the wrappers of any vector environments among `values`."""
    layers = [layer for value in values if isinstance(value, gym.vector.VectorEnv) for layer in unwrap(value)]
    unique = {id(item): item for layer in layers for item in vars(layer).values() if serialization.is_statistics(item)}
    return {f"wrapper_{i}": item for i, item in enumerate(unique.values())}


def _variables(function: FrameType) -> dict[str, Any]:
    """A function's local variables, and the members of those that are namespaces or short containers."""
    found = dict(function.f_locals)
    for name, value in list(found.items()):
        members = vars(value) if isinstance(value, SimpleNamespace) else serialization.children(value) or {}
        if len(members) <= 100:
            found |= {f"{name}.{key}": member for key, member in members.items()}
    return found


def _require_nothing_forgotten(parts: dict[str, Any], variables: dict[str, Any]) -> None:
    """A network, optimiser, scheduler or ring that is in no part would silently start afresh on a resume."""
    states = serialization.live(parts)
    saved_tensors = {leaf.data_ptr() for _, leaf in serialization.leaves(states) if isinstance(leaf, Tensor)}
    holders = [parts, states, *(getattr(part, "__dict__", {}) for part in parts.values())]
    saved_objects = {id(value) for holder in holders for value in holder.values()}
    saved_objects |= {id(leaf) for _, leaf in serialization.leaves(holders)}

    def is_forgotten(value: Any) -> bool:
        if isinstance(value, nn.Module):
            return any(x.data_ptr() not in saved_tensors for x in value.state_dict().values() if isinstance(x, Tensor))
        if isinstance(value, Tensor):
            return value.requires_grad and value.is_leaf and value.data_ptr() not in saved_tensors
        has_state = hasattr(type(value), "state_dict") or isinstance(value, Ring) or serialization.is_statistics(value)
        return has_state and id(value) not in saved_objects

    for name, value in variables.items():
        require(not is_forgotten(value), f"`{name}` has state that a resume would lose; pass it to run.start")
        require(
            not any(map(is_forgotten, _wrapper_statistics([value]).values())),
            f"`{name}` has running statistics that a resume would lose; add its wrapper in make_envs",
        )
    for name, part in parts.items():
        if isinstance(part, torch.optim.Optimizer):
            require(
                not any(is_forgotten(tensor) for group in part.param_groups for tensor in group["params"]),
                f"`{name}` trains parameters that a resume would lose; pass their module to run.start",
            )


def _require_no_outer_wrapper(envs: Any, variables: dict[str, Any]) -> None:
    """Evaluation calls `make_envs`, so it would miss a wrapper that `train` adds afterwards."""
    for value in variables.values():
        if isinstance(value, gym.vector.VectorWrapper) and envs in (layers := unwrap(value)):
            for layer in layers[: layers.index(envs)]:
                require(
                    isinstance(layer, _LEAVE_PLAY_ALONE),
                    f"evaluation would play without {type(layer).__name__}; add it in make_envs",
                )
