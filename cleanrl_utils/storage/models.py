"""Model files: a bare state dict of CPU tensors, read without running pickled code."""

import contextlib
import io
import json
import os
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from cleanrl_utils.envs import _suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system import files

SUFFIX = ".cleanrl_model"
# Those installed, which play a model that comes without its own.
SCRIPTS = {
    "dqn": "dqn_atari",
    "pqn": "pqn_atari",
    "rainbow": "rainbow_atari",
    "ppo": "ppo_procgen",
    "ppo_lstm": "ppo_procgen_lstm",
}


class Model(NamedTuple):
    path: Path
    weights: dict[str, torch.Tensor]
    algorithm: str | None  # None when neither the file's label nor its keys say
    flags: dict[str, Any]  # those it was trained with, as far as they are known


def path_in(folder: Path, exp_name: str) -> Path:
    return folder / (files.safe_name(exp_name) + SUFFIX)


def save(path: Path, network: nn.Module, algorithm: str, flags: dict[str, Any]) -> None:
    with files.replacing(path) as file:
        file.write(_serialized(network, algorithm, flags))


def _serialized(network: nn.Module, algorithm: str, flags: dict[str, Any], **more: Any) -> bytes:
    """The label goes in the state dict's own `_metadata`, which `load_state_dict` passes over."""
    state: Any = network.state_dict()
    weights: Any = OrderedDict()
    for name, tensor in state.items():
        require(
            isinstance(tensor, torch.Tensor), f"a model holds tensors only, and {name} is not one; make it a buffer"
        )
        weights[_plain(name)] = tensor.cpu().contiguous()
    weights._metadata = getattr(state, "_metadata", {})
    label = {"algorithm": algorithm, "flags": flags, **more}
    weights._metadata.setdefault("", {})["onefile_rl"] = json.dumps(label)
    content = io.BytesIO()
    torch.save(weights, content)
    return content.getvalue()


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # which `torch.compile(module)` adds


def _labelled(path: Path) -> tuple[Any, dict[str, Any]]:
    with path.open("rb") as file:
        weights = torch.load(file, map_location="cpu", weights_only=True)
    return weights, json.loads(getattr(weights, "_metadata", {}).get("", {}).get("onefile_rl", "{}"))


def _label(path: Path) -> dict[str, Any]:
    return _labelled(read(path).path)[1]


def read(path: str | Path) -> Model:
    path = Path(os.path.expanduser(path))
    require(path.is_file(), f"there is no model file at {path}")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("wrong checksum")
        weights, label = _labelled(path)
        algorithm, flags = label.get("algorithm"), dict(label.get("flags", {}))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(f"{path} holds pickled objects, which could run code; save a state dict") from None
        with contextlib.suppress(OSError), path.open("rb") as file:
            is_flax = re.match(rb"(?s)[\x81-\x8f]\xa6params", file.read(8))  # a msgpack map
            require(not is_flax, f"{path} holds JAX (Flax) weights, which are not supported; use a PyTorch model")
        raise UsageError(f"{path} is cut short, damaged or not a model file; copy or download it again") from None
    tensors_only = isinstance(weights, dict) and all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in weights.items()
    )
    require(tensors_only and weights, f"{path} holds something other than a state dict of tensors")
    require(not any(tensor.isnan().any() for tensor in weights.values()), f"{path} holds weights that are not finite")
    weights = {_plain(name): tensor for name, tensor in weights.items()}
    guessed_algorithm, guessed_flags = _guess(weights)
    return Model(path, weights, algorithm if isinstance(algorithm, str) else guessed_algorithm, flags or guessed_flags)


def _guess(weights: dict[str, torch.Tensor]) -> tuple[str | None, dict[str, Any]]:
    """What the shapes tell about a file with no label, such as CleanRL's."""
    if "network.0.conv.weight" in weights and "network.5.weight" in weights and "lstm.bias" not in weights:
        scale = len(weights["network.0.conv.weight"]) // 16
        return "ppo", {"model_scale": scale, "pool_head": weights["network.5.weight"].shape[-1] == 32 * scale}
    return "dqn" if "network.9.weight" in weights else "pqn" if "network.13.weight" in weights else None, {}


def require_made_for(model: Model, algorithm: str, env_id: str) -> None:
    """A copy's model may serve the original, and the reverse; `load_into` sees whether the tensors fit."""
    require(
        model.algorithm == algorithm or not {model.algorithm, algorithm} <= SCRIPTS.keys(),
        f"{model.path} is a {str(model.algorithm).upper()} model, not a {algorithm.upper()} one",
    )
    trained_on = str(model.flags.get("env_id", env_id))
    require(
        _suites.identify(trained_on) == _suites.identify(env_id),
        f"{model.path} was trained on another game, {trained_on}, not {env_id}; change --env-id",
    )


def load_into(network: nn.Module, model: Model) -> None:
    own, weights = network.state_dict(), {_plain(name): tensor for name, tensor in model.weights.items()}
    expected = {_plain(name): tensor for name, tensor in own.items()}
    strays = sorted(expected.keys() ^ weights.keys())
    require(not strays, f"{model.path} is from another algorithm or network: {', '.join(strays[:3])} on one side only")
    for name, tensor in expected.items():
        found, wanted = tuple(weights[name].shape), tuple(tensor.shape)
        sizes = sorted([*found[:1], *wanted[:1]])
        if (
            found != wanted
            and name in ("network.9.weight", "network.13.weight")
            and found[1:] == wanted[1:]
            and sizes[-1] <= 18
        ):
            other = "game" + " or --full-action-space" * (sizes[-1] == 18)
            raise UsageError(f"{model.path} is for another {other}: it has {found[0]} actions and this one {wanted[0]}")
        require(found == wanted, f"{model.path} is from another network: {name} is {found}, not {wanted}")
    learned = (weights.get(_plain(name), tensor) for name, tensor in network.named_parameters())  # a mask may hold inf
    require(all(tensor.isfinite().all() for tensor in learned), f"{model.path} holds weights that are not finite")
    network.load_state_dict({name: weights[_plain(name)] for name in own})


def _transfer_into(network: nn.Module, model: Model) -> str:
    """Load the tensors that fit by name and shape, and say which did not."""
    own = {_plain(name): tensor for name, tensor in network.state_dict().items()}
    given = {_plain(name): tensor for name, tensor in model.weights.items()}
    fitting = {name: tensor for name, tensor in given.items() if name in own and tensor.shape == own[name].shape}
    require(fitting, f"--transfer: no tensor of {model.path} fits this network by name and shape")
    load_into(network, model._replace(weights=own | fitting))
    lines = [f"Loaded {len(fitting)} of the network's {len(own)} tensors from {model.path}."]
    if sum(map(torch.numel, fitting.values())) < 0.001 * sum(map(torch.numel, own.values())):
        lines.append("warning: that is next to nothing, so this run in effect starts from scratch.")
    for words, side in {"Left as initialised": own, "Not used from the model": given}.items():
        if rest := [name for name in side if name not in fitting]:
            lines.append(f"{words}: {', '.join(rest)}")
    return "\n".join(lines)
