"""Model files: a bare state dict of CPU tensors, read without running pickled code."""

import inspect
import io
import json
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from cleanrl_utils.envs.ids import game_name
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.system import files

SUFFIX = ".cleanrl_model"
SCRIPTS = {"dqn": "dqn_atari", "ppo": "ppo_procgen"}


class Model(NamedTuple):
    path: Path
    weights: dict[str, torch.Tensor]
    algorithm: str | None  # None when neither the file's label nor its keys say
    flags: dict[str, Any]  # those it was trained with, as far as they are known


def path_in(folder: Path, exp_name: str) -> Path:
    return folder / (files.safe_name(exp_name) + SUFFIX)


def save(path: Path, network: nn.Module, algorithm: str, flags: dict[str, Any]) -> None:
    """The label goes in the state dict's own `_metadata`, which `load_state_dict` passes over."""
    weights: Any = network.state_dict()
    for name, tensor in weights.items():
        weights[name] = tensor.cpu().contiguous()
    weights._metadata[""]["onefile_rl"] = json.dumps({"algorithm": algorithm, "flags": flags})
    content = io.BytesIO()
    torch.save(weights, content)
    with files.replacing(path) as file:
        file.write(content.getbuffer())


def read(path: str | Path) -> Model:
    path = Path(path)
    require(path.is_file(), f"there is no model file at {path}")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise ValueError("wrong checksum")
        with path.open("rb") as file:
            weights = torch.load(file, map_location="cpu", weights_only=True)
        label = json.loads(getattr(weights, "_metadata", {}).get("", {}).get("onefile_rl", "{}"))
        algorithm, flags = label.get("algorithm"), dict(label.get("flags", {}))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(f"{path} holds pickled objects, which could run code; save a state dict") from None
        raise UsageError(f"{path} is cut short, damaged or not a model file; copy or download it again") from None
    tensors_only = isinstance(weights, dict) and all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in weights.items()
    )
    require(tensors_only and weights, f"{path} holds something other than a state dict of tensors")
    require(all(tensor.isfinite().all() for tensor in weights.values()), f"{path} holds weights that are not finite")
    guessed_algorithm, guessed_flags = _guess(weights)
    return Model(path, weights, algorithm if algorithm in SCRIPTS else guessed_algorithm, flags or guessed_flags)


def _guess(weights: dict[str, torch.Tensor]) -> tuple[str | None, dict[str, Any]]:
    """What the shapes tell about a file with no label, such as CleanRL's."""
    if "network.0.conv.weight" in weights and "network.5.weight" in weights:
        scale = len(weights["network.0.conv.weight"]) // 16
        return "ppo", {"model_scale": scale, "pool_head": weights["network.5.weight"].shape[-1] == 32 * scale}
    return "dqn" if "network.9.weight" in weights else None, {}


def require_made_for(model: Model, algorithm: str, env_id: str) -> None:
    require(
        model.algorithm in (None, algorithm),
        f"{model.path} is a {str(model.algorithm).upper()} model, not a {algorithm.upper()} one",
    )
    trained_on = str(model.flags.get("env_id", env_id))
    require(
        trained_on == env_id or game_name(algorithm, trained_on) == game_name(algorithm, env_id),
        f"{model.path} was trained on another game, {trained_on}, not {env_id}; change --env-id",
    )


def load_into(network: nn.Module, model: Model) -> None:
    expected = network.state_dict()
    strays = sorted(expected.keys() ^ model.weights.keys())
    require(not strays, f"{model.path} is from another algorithm or network: {', '.join(strays[:3])} on one side only")
    for name, tensor in expected.items():
        found, wanted = tuple(model.weights[name].shape), tuple(tensor.shape)
        if found != wanted and name == "network.9.weight" and found[1:] == wanted[1:]:
            raise UsageError(f"{model.path} is for another game: it has {found[0]} actions and this one {wanted[0]}")
        require(found == wanted, f"{model.path} is from another network: {name} is {found}, not {wanted}")
    network.load_state_dict(dict(model.weights))


def build(network_class: Callable[..., nn.Module], envs: Any, model: Model) -> nn.Module:
    """`network_class(envs)` with `model`'s weights.

    A constructor parameter named after a flag gets the value that the model was trained with, and one named
    `args` gets them all.
    """
    parameters = list(inspect.signature(network_class).parameters)[1:]
    known = {**model.flags, "args": type("Args", (), model.flags)}
    with torch.random.fork_rng(devices=[]):
        network = network_class(envs, **{name: known[name] for name in parameters if name in known})
    load_into(network, model)
    return network.eval()
