"""What a run saves, when, and where it may stop; and the state that a script has left out."""

import errno
import time
from collections import deque
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import distributed, seeding
from cleanrl_utils.envs import unwrap
from cleanrl_utils.errors import Diverged, RunError, require
from cleanrl_utils.ring import Ring
from cleanrl_utils.run.progress import _Metrics
from cleanrl_utils.storage import checkpoint, layout, plain_state, serialization
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system.console import say

IN_PLACE = (Tensor, np.ndarray, torch.Generator, np.random.Generator, deque, Ring)
REWARDS_ONLY = (
    gym.vector.VectorRewardWrapper,
    gym.wrappers.vector.NormalizeReward,
    gym.wrappers.vector.RecordEpisodeStatistics,
)
LONG_ITERATION = 8  # laps
RETRY_SECONDS = (0.25, 0.5, 1)  # within one save


def is_restorable(part: Any) -> bool:
    return hasattr(part, "load_state_dict") or isinstance(part, IN_PLACE) or serialization.is_statistics(part)


def statistics_in(values: Iterable[Any]) -> dict[str, Any]:
    """The running statistics of wrappers, such as NormalizeReward's, in any vector environments among `values`."""
    vectors = [value for value in values if isinstance(value, gym.vector.VectorEnv)]
    held = (item for envs in vectors for layer in unwrap(envs) for item in vars(layer).values())
    unique = {id(item): item for item in held if serialization.is_statistics(item)}
    return {f"wrapper_{i}": item for i, item in enumerate(unique.values())}


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's own, and what those of them hold that are namespaces or short containers."""
    found = dict(frame.f_locals)
    for name, value in list(found.items()):
        items = vars(value) if isinstance(value, SimpleNamespace) else serialization.children(value) or {}
        if len(items) <= 100:
            found |= {f"{name}.{key}": item for key, item in items.items()}
    return found


class Parts:
    """After `target = deepcopy(network)`, the part is the new object, as it would be to `torch.save`."""

    def __init__(self, parts: dict[str, Any]) -> None:
        for name, part in parts.items():
            require(
                is_restorable(part),
                f"run.start cannot restore {name}, a {type(part).__name__}, in place; "
                "pass a tensor, an array, or an object with state_dict and load_state_dict",
            )
        self._parts = parts
        self._holders: dict[str, tuple[FrameType, str]] = {}

    def follow(self, frame: FrameType) -> None:
        """From now on, a part is whatever its variable in that function holds."""
        held = variables(frame)
        for key, part in self.now().items():
            if names := [name for name, value in held.items() if value is part]:
                self._holders[key] = frame, key if key in names else names[0]

    def forget_variables(self) -> None:
        self._holders.clear()

    def now(self) -> dict[str, Any]:
        known = set(map(id, self._parts.values()))
        for key, (frame, name) in self._holders.items():
            new = variables(frame).get(name)
            only_wraps = isinstance(new, nn.Module) and self._parts[key] in new.children()  # as torch.compile's result
            is_loop_variable = name != key and id(new) in known
            if is_restorable(new) and not only_wraps and not is_loop_variable:
                self._parts[key] = new
        return self._parts

    @property
    def network(self) -> nn.Module:
        return next(iter(self.now().values()))

    def oversights(self, frame: FrameType, envs: Any) -> Iterator[str]:
        """Those of that function's variables that a resume or an evaluation would lack, in words."""
        parts = self.now()
        held = [parts, serialization.live(parts), *(getattr(part, "__dict__", {}) for part in parts.values())]
        leaves = [leaf for _, leaf in serialization.leaves(held)]
        known = {id(value) for holder in held for value in holder.values()} | set(map(id, leaves))
        saved = {leaf.data_ptr() for _, leaf in serialization.leaves(held[1]) if isinstance(leaf, Tensor)}

        def is_lost(value: Any) -> bool:
            if isinstance(value, nn.Module):
                return any(x.data_ptr() not in saved for x in value.state_dict().values() if isinstance(x, Tensor))
            if isinstance(value, Tensor):
                return value.requires_grad and value.is_leaf and value.data_ptr() not in saved
            has_state = (
                hasattr(type(value), "state_dict") or isinstance(value, Ring) or serialization.is_statistics(value)
            )
            return has_state and id(value) not in known

        for name, value in variables(frame).items():
            if is_lost(value):
                yield f"`{name}` has state that a resume would lose; pass it to run.start"
            if any(map(is_lost, statistics_in([value]).values())):
                yield f"`{name}` has running statistics that a resume would lose; add its wrapper in make_envs"
            if isinstance(value, gym.vector.VectorWrapper) and envs in (layers := unwrap(value)):
                for layer in layers[: layers.index(envs)]:
                    if not isinstance(layer, REWARDS_ONLY):
                        yield f"evaluation would play without {type(layer).__name__}; add it in make_envs"
        for name, part in parts.items():
            for group in part.param_groups if isinstance(part, torch.optim.Optimizer) else []:
                if any(map(is_lost, group["params"])):
                    yield f"`{name}` trains parameters that a resume would lose; pass their module to run.start"


class Checkpoints:
    """Training can go on only from a *mark*, the top of its loop.

    Where marks are far apart, a copy of the state is kept at each, so that a stop need not wait for the next one.
    """

    metrics: _Metrics
    trial: Any = None  # of the network's outputs, where there is one

    def __init__(
        self, folder: RunFolder, parts: Parts, count: SimpleNamespace, device: torch.device, as_made: dict[str, Any]
    ) -> None:
        """`as_made` are the attributes that `make_network` gave the network."""
        self._as_made = as_made
        self.folder, self.parts, self.count, self.device = folder, parts, count, device
        self.store = checkpoint.Checkpoint(folder.path / layout.CHECKPOINT)
        self.saved_step: int | None = None
        # What evaluations change. It is replaced and never changed in place, so an earlier copy stays as it was.
        self.results: dict[str, Any] = {"evaluated_step": 0, "history": {"evaluations": [], "best": None}}
        self.copy: dict[str, Any] | None = None
        self.laps = LONG_ITERATION + 1  # since the last mark
        self.vector_steps = 0  # likewise
        self._marked_step = self._completed_step = count.global_step
        self._saved_at = time.perf_counter()
        self._minutes = folder.args.checkpoint_minutes if distributed.rank() == 0 else 0

        fresh, self._first_attributes = serialization.live(parts.now()), plain_state.read(parts.now())
        serialization.encode({"parts": fresh})  # refuses what could not be saved
        # A ring goes on changing, and is too large to copy.
        self._can_copy = not any(isinstance(leaf, Ring) for _, leaf in serialization.leaves(fresh))
        self._may_diverge = [name for name, state in fresh.items() if not serialization.has_nan(state)]

    def restore(self, state: dict[str, Any] | None) -> None:
        step, ranks = self.count.global_step, distributed.size()
        if state:
            self.store.load(state, self.parts.now())
            self.saved_step, self.results = step, {key: state.get(key, value) for key, value in self.results.items()}
            plain_state.restore(self.parts.now(), state.get("numbers", {}))
        if state and len(state["random"]) == ranks:
            seeding.set_states(state["random"][distributed.rank()], self.device)
        elif state or ranks > 1:  # the ranks began with the same weights, and must now draw apart
            seeds = seeding.derive(self.folder.args.seed, ranks, "rank", step)
            seeding.seed_everything(seeds[distributed.rank()], self.device)

    def mark(self) -> None:
        if self.count.global_step < self._marked_step:
            raise RunError("run.count.global_step went back; start the loop from its value, which a resume restores")
        is_long = self.laps > LONG_ITERATION or self.vector_steps > 1
        self.copy = self.export() if self._can_copy and is_long else None
        self.laps = self.vector_steps = 0
        self._marked_step = self._completed_step = self.count.global_step
        if self._minutes and time.perf_counter() - self._saved_at >= self._minutes * 60:
            try:
                self.save(self.copy or self.export(exchange=False))
            except OSError as error:
                say(f"warning: cannot write a checkpoint ({error.strerror}); the next try is within a minute.")
                self._saved_at = time.perf_counter() - max(0, self._minutes - 1) * 60

    def complete_step(self) -> None:
        self.vector_steps, self._completed_step = self.vector_steps + 1, self.count.global_step

    def before_this_step(self) -> dict[str, Any]:
        """The state to go on from when a call of the environments has not returned. A script may have counted it."""
        state = self.copy or self.export(exchange=False)
        return self.copy or state | {"counters": state["counters"] | {"global_step": self._completed_step}}

    def export(self, exchange: bool = True) -> dict[str, Any]:
        """With `exchange`, every rank must call it. Without, the other ranks get new random streams on a resume."""
        randoms, logs = [seeding.get_states(self.device)], self.metrics.logs
        if exchange or distributed.size() == 1:
            self.metrics.write_episodes()
            randoms = distributed.gather(randoms[0])
            self._require_one_agent()
        return {
            "parts": checkpoint.export(self.parts.now()),
            "numbers": plain_state.changed(self.parts.now(), self._first_attributes),
            "attributes": self.model_attributes(),
            "counters": dict(vars(self.count)),
            "random": randoms,
            "seconds": dict(self.metrics.seconds),
            "episodes": self.metrics.episodes,
            "log_sizes": logs.sizes() if logs else {},
            **self.results,
        }

    def model_attributes(self) -> dict[str, Any]:
        return plain_state.changed({"network": self.parts.network}, self._as_made)

    def _require_one_agent(self) -> None:
        for name, part in self.parts.now().items() if distributed.size() > 1 else ():
            if isinstance(part, nn.Module) and (firsts := [p.detach().flatten()[:16] for p in part.parameters()]):
                ours, *others = distributed.gather(torch.cat(firsts).float().cpu().numpy())
                require(
                    all(np.allclose(ours, theirs, rtol=0, atol=1e-4, equal_nan=True) for theirs in others),
                    f"the ranks have different weights in {name}; call distributed.average_gradients before each step",
                )

    def save(self, state: dict[str, Any], again: bool = False) -> None:
        step = state["counters"]["global_step"]
        if step != self.saved_step or again:
            self._require_finite(state)
            self.require_sound_network()
            for seconds in RETRY_SECONDS:
                try:
                    self._write(state)
                    break
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):  # which waiting seldom cures
                        raise
                    time.sleep(seconds)
            else:
                self._write(state)
        self._saved_at = time.perf_counter()

    def _write(self, state: dict[str, Any]) -> None:
        if self.metrics.logs:
            self.metrics.logs._secure()
        self.store.folder = self.folder.path / layout.CHECKPOINT  # which may have moved
        self.store.save(state)
        self.saved_step = state["counters"]["global_step"]
        self.folder._note(checkpoint=True)

    def require_sound_network(self) -> None:
        """Finite weights can still be so large that the outputs are not."""
        if not checkpoint.is_finite(list(self.parts.network.parameters())):
            raise Diverged("the network is no longer finite")
        if self.trial:
            self.trial.network = self.parts.network
            self.trial.require_finite()

    def _require_finite(self, state: dict[str, Any]) -> None:
        """Infinity is a value like any other in a tree or a mask, but not in what is learned."""
        for name in self._may_diverge:
            part, saved = self.parts.now()[name], state["parts"][name]
            if isinstance(part, nn.Module):
                learned = [saved.get(key) for key, _ in part.named_parameters()]
            else:
                learned = saved if isinstance(part, torch.optim.Optimizer | nn.Parameter) else []
            if serialization.has_nan(saved) or not checkpoint.is_finite(learned):
                raise Diverged(f"{name} is no longer finite")
