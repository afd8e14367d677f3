"""Evaluation: seeded, on raw rewards and whole games.

Each episode gets an environment and a random stream of its own, so short episodes are not favoured and
nothing that training uses is touched.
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


@dataclass
class Evaluation:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    cut: list[bool] = field(default_factory=list)
    """Whether each game was stopped at the frame cap."""
    held_out: "Evaluation | None" = None
    """The same on levels that training never saw, where there are any."""
    levels: list[int] = field(default_factory=list)
    """The id of each episode's level, in Procgen."""
    limit: str = field(default="frame cap", compare=False)
    """What cuts a game, in words."""

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    def add(self, episodes: list[tuple[float, int, bool]]) -> None:
        for score, length, cut in episodes:
            self.returns.append(score)
            self.lengths.append(length)
            self.cut.append(cut)

    def as_dict(self) -> dict[str, Any]:
        content = {"mean_return": self.mean, "std_return": float(np.std(self.returns))}
        if self.held_out:
            content["generalization_gap"] = self.mean - self.held_out.mean
        episodes = {"returns": self.returns, "lengths": self.lengths, "cut": self.cut}
        return content | episodes | ({"held_out": self.held_out.as_dict()} if self.held_out else {})

    def __str__(self) -> str:
        text = f"mean return {self.mean:.2f} +/- {np.std(self.returns):.2f} over {len(self.returns)} episodes"
        if any(self.cut):
            text += f" ({sum(self.cut)} cut at the {self.limit})"
        if self.held_out:
            text += f"; held-out levels {self.held_out.mean:.2f}, gap {self.mean - self.held_out.mean:.2f}"
        return text


@contextmanager
def playing(network: nn.Module) -> Iterator[torch.device]:
    """Put `network` in evaluation mode for a while, and give its device.

    Afterwards its modes, attributes and buffers are what they were, and so are the global random streams.
    """
    device = next(network.parameters(), torch.empty(0)).device
    holders = [holder for module in network.modules() for holder in (vars(module), module._buffers)]
    contents, random_states = [dict(holder) for holder in holders], seeding.get_states(device)
    buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
    with torch.no_grad():
        try:
            network.eval()
            yield device
        finally:
            for holder, content in zip(holders, contents, strict=True):
                holder.clear()
                holder.update(content)
            for buffer, values in buffers:
                buffer.data.copy_(values)
            seeding.set_states(random_states, device)


def finite_outputs() -> Any:
    """Inside, a layer that gives NaN or infinity is divergence. Minus infinity is not, since masks are made of it."""

    def check(layer: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and not (output < torch.inf).all():
            raise Diverged(f"the output of the network's {type(layer).__name__} is not finite")

    return nn.modules.module.register_module_forward_hook(check)


def act(policy: Any, obs: Tensor, games: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    if obs.is_floating_point() and obs.isnan().any():
        raise RunError("an observation holds NaN, so the agent cannot choose an action")
    actions = policy(obs, games, firsts)
    actions = actions.cpu().numpy() if isinstance(actions, Tensor) else np.asarray(actions)
    require(actions.shape[:1] == games.shape, f"the policy gave actions of {actions.shape} for {len(games)} games")
    return actions
