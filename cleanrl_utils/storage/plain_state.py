"""State that `state_dict` leaves out of a checkpoint or a model: plain attributes, and the scale of the rewards."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils.storage import serialization

_MOMENTS = ("mean", "var", "count")
_WITH_OWN_BOOKKEEPING = ("cleanrl_utils.accelerate", "cleanrl_utils.ring", "cleanrl_utils.priorities")  # in `_names`
_OF_THIS_PROCESS = ("training", "fused")  # a module's mode, and whether an LSTM uses cuDNN


def _holders(parts: dict[str, Any]) -> dict[str, Any]:
    """The parts and all their layers, by dotted name."""
    return {
        prefix.replace("._orig_mod", ""): holder
        for key, part in parts.items()
        for prefix, holder in (part.named_modules(prefix=key) if isinstance(part, nn.Module) else [(key, part)])
        if hasattr(holder, "__dict__")
    }


def read(parts: dict[str, Any]) -> dict[str, Any]:
    """Each number or text, as in `agent.temperature`. A tensor of one number is given as a list of that number."""
    found: dict[str, Any] = {}
    for prefix, holder in _holders(parts).items():
        is_ours = type(holder).__module__.startswith(_WITH_OWN_BOOKKEEPING)
        for name, value in vars(holder).items():
            if name in _OF_THIS_PROCESS or (is_ours and name.startswith("_")):
                continue
            if isinstance(value, Tensor) and value.dim() == 0:
                found[f"{prefix}.{name}"] = [value.item()]
            elif type(plain := value.item() if isinstance(value, np.generic) else value) in (bool, int, float, str):
                found[f"{prefix}.{name}"] = plain
    return found


def changed(parts: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in read(parts).items() if name not in before or before[name] != value}


def restore(parts: dict[str, Any], values: dict[str, Any]) -> None:
    """Only a plain value is replaced, since a downloaded model's label may name any attribute."""
    holders = _holders(parts)
    for key, value in values.items():
        prefix, _, name = key.rpartition(".")
        attributes = vars(holders[prefix]) if prefix in holders else {}
        present = attributes.get(name)
        if isinstance(present, Tensor) and present.dim() == 0 and isinstance(value, list):
            present.detach().fill_(*value)  # the script or a CUDA graph may hold that tensor
        elif isinstance(present, int) and isinstance(value, float) and value.is_integer():
            attributes[name] = int(value)  # release 6ef6d37 stored every number as a float
        elif isinstance(present, int | float | str | np.generic | Tensor | None):
            attributes[name] = torch.tensor(*value) if isinstance(value, list) else value


def of_part(values: dict[str, Any], key: str) -> dict[str, Any]:
    """Those of one part, named as in a model's label. A checkpoint of release 6ef6d37 has no others."""
    return {f"network{name.removeprefix(key)}": value for name, value in values.items() if name.startswith(f"{key}.")}


def reward_statistics(states: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Of the parts' states, those that are the running mean and variance of one number."""
    found = {name: vars(state) if serialization.is_statistics(state) else state for name, state in states.items()}
    return {
        name: {moment: float(state[moment]) for moment in _MOMENTS}
        for name, state in found.items()
        if isinstance(state, dict) and state.keys() == set(_MOMENTS) and np.ndim(state["mean"]) == 0
    }


def reward_statistics_in(state: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The same for a checkpoint as it was read, whose other parts may need classes that are not defined here."""
    parts = {name: part for name, part in state["parts"].items() if isinstance(part, dict)}
    moments = {
        name: part["items"] if part.get(serialization.TAG) == "statistics" else part for name, part in parts.items()
    }
    return reward_statistics(
        {name: serialization.decode(one) for name, one in moments.items() if one.keys() == set(_MOMENTS)}
    )
