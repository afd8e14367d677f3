"""When a run saves, what it saves, and where it may stop."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from cleanrl_utils import distributed, seeding
from cleanrl_utils.errors import RunError, require
from cleanrl_utils.run._history import History
from cleanrl_utils.run._metrics import Metrics
from cleanrl_utils.storage import _layout, _state, checkpoint
from cleanrl_utils.storage.run_folder import RunFolder

LONG_ITERATION = 8  # laps


class Checkpoints:
    """Training can go on only from a *mark*, the top of its loop.

    Where marks are far apart, a copy of the state is kept at each, so that a stop need not wait for the next one.
    """

    metrics: Metrics
    refresh: Callable[[], None]  # brings `parts` up to date

    def __init__(self, folder: RunFolder, parts: dict[str, Any], count: SimpleNamespace, device: torch.device) -> None:
        self.folder, self.parts, self.count, self.device = folder, parts, count, device
        self.store = checkpoint.Checkpoint(folder.path / _layout.CHECKPOINT)
        self.saved_step: int | None = None
        self.evaluated_step = 0
        self.history = History(folder, count.global_step)
        self.copy: dict[str, Any] | None = None
        self.laps = LONG_ITERATION + 1  # since the last mark
        self._marked_step = count.global_step
        self._saved_at = time.perf_counter()
        self._minutes = folder.args.checkpoint_minutes if distributed.rank() == 0 else 0

        fresh = _state.live(parts)
        _state.encode(fresh)  # refuses what could not be saved
        self._can_copy = not _state.has_rings(fresh)  # a ring goes on changing, and is too large to copy
        self._may_diverge = [name for name, state in fresh.items() if not _state.has_nan(state)]

    def restore(self, state: dict[str, Any] | None) -> None:
        step, ranks = self.count.global_step, distributed.size()
        if state:
            self.store.load(state, self.parts)
            self.saved_step, self.evaluated_step = step, state["evaluated_step"]
            self.history.state = state.get("history", self.history.state)
        if state and len(state["random"]) == ranks:
            seeding.set_states(state["random"][distributed.rank()], self.device)
        elif state or ranks > 1:  # the ranks began with the same weights, and must now draw apart
            seeding.seed_everything(seeding.derive(self.folder.args.seed, ranks, "rank", step)[distributed.rank()])

    @property
    def network(self) -> nn.Module:
        self.refresh()
        return next(iter(self.parts.values()))

    def snapshot_if_due(self) -> None:
        """Before the checkpoint of the same step, so that a resume never lacks one."""
        if self.metrics.logs and self.history.is_due(self.count.global_step):
            if not checkpoint.is_finite(list(self.network.parameters())):
                raise self.diverged("the network is no longer finite")
            self.metrics.logs.flush()  # which follows a folder that has moved
            self.history.snapshot(self.network, self.count.global_step)

    def mark(self, keep_copy: bool) -> None:
        if self.count.global_step < self._marked_step:
            raise RunError("run.count.global_step went back; start the loop from its value, which a resume restores")
        self.snapshot_if_due()
        self.copy = self.export() if keep_copy or (self._can_copy and self.laps > LONG_ITERATION) else None
        self.laps, self._marked_step = 0, self.count.global_step
        if self._minutes and time.perf_counter() - self._saved_at >= self._minutes * 60:
            self.save(self.copy or self.export(exchange=False))

    def export(self, exchange: bool = True) -> dict[str, Any]:
        """With `exchange`, every rank must call it. Without, the other ranks get new random streams on a resume."""
        self.refresh()
        randoms = [seeding.get_states(self.device)]
        if exchange or distributed.size() == 1:
            self.metrics.write_episodes()
            randoms = distributed.gather(randoms[0])
            self._require_one_agent()
        return {
            "parts": checkpoint.export(self.parts),
            "counters": dict(vars(self.count)),
            "random": randoms,
            "seconds": dict(self.metrics.seconds),
            "episodes": self.metrics.episodes,
            **self.results(),
        }

    def results(self) -> dict[str, Any]:
        """The part of a checkpoint that an evaluation changes."""
        sizes = self.metrics.logs.sizes() if self.metrics.logs else {}
        return {"evaluated_step": self.evaluated_step, "history": self.history.state, "log_sizes": sizes}

    def _require_one_agent(self) -> None:
        for name, part in self.parts.items() if distributed.size() > 1 else ():
            if isinstance(part, nn.Module) and (firsts := [p.detach().flatten()[:16] for p in part.parameters()]):
                ours, *others = distributed.gather(torch.cat(firsts).float().cpu().numpy())
                require(
                    all(np.allclose(ours, theirs, rtol=0, atol=1e-4, equal_nan=True) for theirs in others),
                    f"the ranks have different weights in {name}; call distributed.average_gradients before each step",
                )

    def save(self, state: dict[str, Any], again: bool = False) -> None:
        step = state["counters"]["global_step"]
        if step != self.saved_step or again:
            self.require_finite(state)
            if self.metrics.logs:
                self.metrics.logs._secure()
            self.store.save(state)
            self.saved_step = step
            self.folder._note_checkpoint()
        self._saved_at = time.perf_counter()

    def require_finite(self, state: dict[str, Any]) -> None:
        """Infinity is a value like any other in a tree or a mask, but not in what is learned."""
        for name in self._may_diverge:
            part, saved = self.parts[name], state["parts"][name]
            if isinstance(part, nn.Module):
                learned = [saved.get(key) for key, _ in part.named_parameters()]
            else:
                learned = saved if isinstance(part, torch.optim.Optimizer | nn.Parameter) else []
            if _state.has_nan(saved) or not checkpoint.is_finite(learned):
                raise self.diverged(f"{name} is no longer finite")

    def diverged(self, symptom: str) -> RunError:
        kept = "" if self.saved_step is None else f" The checkpoint from step {self.saved_step:,} is kept."
        return RunError(f"training diverged by step {self.count.global_step:,}: {symptom}.{kept}")
