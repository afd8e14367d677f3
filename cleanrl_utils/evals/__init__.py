"""Evaluation: seeded, on raw rewards and whole episodes. `evals.loop` plays them.

Each episode gets an environment and a random stream of its own, so short episodes are not favoured and nothing that
training uses is touched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import seeding
from cleanrl_utils.errors import Diverged, RunError, require
from cleanrl_utils.system.console import readable


@dataclass
class Evaluation:
    """Each list has an entry for each episode."""

    returns: list[float]
    lengths: list[int]
    cut: list[bool]
    """Whether it was stopped at the `limit`."""
    held_out: "Evaluation | None" = None
    """The same on levels that training never saw, where there are any."""
    levels: list[int] = field(default_factory=list)
    """The id of its level, in Procgen."""
    limit: str = "frame cap"

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    def as_dict(self) -> dict[str, Any]:
        """As in `summary.json`."""
        content: dict[str, Any] = {"mean_return": self.mean, "std_return": float(np.std(self.returns))}
        content |= {"returns": self.returns, "lengths": self.lengths, "cut": self.cut}
        if self.held_out:
            content |= {"generalization_gap": self.mean - self.held_out.mean, "held_out": self.held_out.as_dict()}
        return content

    def __str__(self) -> str:
        episodes = "1 episode" if len(self.returns) == 1 else f"{len(self.returns)} episodes"
        text = f"mean return {readable(self.mean, float(np.std(self.returns)))} over {episodes}"
        if any(self.cut) and not (all(self.cut) and self.limit == "time limit"):  # where every episode lasts that long
            text += f" ({sum(self.cut)} reached the {self.limit})"
        if self.held_out:
            text += f"; held-out levels {self.held_out.mean:.2f}, gap {self.mean - self.held_out.mean:.2f}"
        return text


@contextmanager
def playing(network: nn.Module) -> Iterator[torch.device]:
    """Put `network` in evaluation mode for a while, without gradients, and give its device.

    Afterwards its modes, attributes and buffers are what they were, and so are the global random streams.
    """
    device = next(network.parameters(), torch.empty(0)).device
    # A module keeps its mode and attributes in one dict, and its buffers in another.
    dicts = [(one, one.copy()) for module in network.modules() for one in (vars(module), vars(module)["_buffers"])]
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        with seeding.kept(device), torch.no_grad():
            network.eval()
            yield device
    finally:
        for one, before in dicts:
            one.clear()
            one.update(before)
        for buffer, values in buffers:
            buffer.data.copy_(values)


def finite_outputs() -> Any:
    """A context in which a layer that gives NaN or infinity raises `Diverged`. Minus infinity is allowed, for masks."""

    def check(layer: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and not (output < torch.inf).all():
            raise Diverged(f"the output of the network's {type(layer).__name__} is not finite")

    return nn.modules.module.register_module_forward_hook(check)


def act(policy: Any, obs: Tensor, games: np.ndarray, firsts: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
    """Call a script's policy, as `contract.Policy` describes it, and give its actions as an array."""
    if obs.is_floating_point() and obs.isnan().any():
        raise RunError("an observation holds NaN, so the agent cannot choose an action")
    legal = {} if masks is None else {"masks": torch.tensor(masks, device=obs.device)}
    actions = policy(obs, games, firsts, **legal)
    actions = np.asarray(actions.cpu() if isinstance(actions, Tensor) else actions)
    require(actions.shape[:1] == games.shape, f"the policy gave actions of {actions.shape} for {len(games)} rows")
    return actions
