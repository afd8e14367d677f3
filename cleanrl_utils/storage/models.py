"""Model files, and which of a run folder's models is meant.

A model file is a bare state dict of CPU tensors, as CleanRL's are. Its *label* (the algorithm, flags, step and so on)
is JSON in the state dict's `_metadata`, which `load_state_dict` ignores. No pickled code is ever run.
"""

import contextlib
import inspect
import json
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cleanrl_utils import SCRIPTS, seeding
from cleanrl_utils.envs import ids
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import checkpoint, layout, migrations, plain_state, script_code, serialization
from cleanrl_utils.system import console, files

WITHHELD = "<withheld>"  # in an upload, in place of a flag that is not fit to publish
EVALUATION_FLAGS = ("eval_episodes", "eval_epsilon", "eval_deterministic")  # a snapshot carries its own
_COMPILED = "_orig_mod."  # the prefix that `torch.compile(module)` adds to names


class Model(NamedTuple):
    path: Path
    weights: dict[str, Tensor]
    label: dict[str, Any]  # empty in a model of CleanRL's
    algorithm: str | None  # None if neither the label nor the names of the weights say
    flags: dict[str, Any]  # those that it was trained with, as far as they are known
    script: Path | None = None  # its run's copy of the training script

    def from_run(self, folder: Path, config: dict[str, Any]) -> "Model":
        """With all that its run folder knows."""
        script = layout.script_copy(folder, config)
        return self._replace(algorithm=config["algorithm"], flags=config["args"] | self.flags, script=script)


# Writing


def save(path: Path, network: nn.Module, algorithm: str, flags: dict[str, Any]) -> None:
    files.write(path, serialized(network, algorithm=algorithm, flags=flags))


def serialized(network: nn.Module, **label: Any) -> bytes:
    return dump(network.state_dict(), label)


def dump(state: dict[str, Any], label: dict[str, Any]) -> bytes:
    weights = _plain(state)
    _metadata(weights).setdefault("", {})["onefile_rl"] = json.dumps(label)
    return serialization.dump(weights)


def _plain(state: dict[str, Any]) -> dict[str, Tensor]:
    """A state dict as it is stored: on the CPU, contiguous, and under the names of the uncompiled network."""
    weights = OrderedDict()
    for name, tensor in state.items():
        require(torch.is_tensor(tensor), f"a model holds tensors only, and {name} is not one; make it a buffer")
        weights[name.replace(_COMPILED, "")] = tensor.cpu().contiguous()
    vars(weights)["_metadata"] = _metadata(state)
    return weights


def _metadata(state: dict[str, Any]) -> dict[str, Any]:
    return getattr(state, "_metadata", {})


# Reading


def read(path: str | Path) -> Model:
    """A model file, or a run folder's model."""
    path = console.path(str(path))
    if path.is_dir():
        return of_run(path)
    require(path.is_file(), f"there is no model file at {path}")
    try:
        weights = _plain(serialization.load(path.read_bytes()))
        label = json.loads(_metadata(weights).get("", {}).get("onefile_rl", "{}"))
        algorithm, flags = (label["algorithm"], label["flags"]) if label else _identify_cleanrl(weights)
    except Exception:
        raise UsageError(
            f"{path} is damaged, or is not a state dict of tensors; pickled objects and JAX weights are not read"
        ) from None
    require(not serialization.has_nan(weights), f"{path} holds weights that are not finite")
    return Model(path, weights, label, algorithm, flags)


def _identify_cleanrl(weights: dict[str, Tensor]) -> tuple[str | None, dict[str, Any]]:
    """The algorithm and flags of a file with no label, if it has the keys of one of CleanRL's networks."""
    if {"network.0.conv.weight", "network.5.weight"} <= weights.keys() and "lstm.bias" not in weights:
        scale = len(weights["network.0.conv.weight"]) // 16
        return "ppo", {"model_scale": scale, "pool_head": weights["network.5.weight"].shape[-1] == 32 * scale}
    if "network.9.weight" in weights:
        return "dqn", {}
    return "pqn" if "network.13.weight" in weights else None, {}


def path_in(folder: Path, exp_name: str) -> Path:
    return folder / layout.model_name(exp_name)


def of_run(folder: Path, snapshot: str | None = None) -> Model:
    """The `snapshot`; else the final model, or the checkpoint of a run that is unfinished or saved none."""
    config = layout.read_config(folder)
    if snapshot is not None:
        return read(_snapshot_path(folder, snapshot)).from_run(folder, config)
    path = path_in(folder, config["args"]["exp_name"])
    is_final = path.exists() and migrations.is_output(config, path.name) and (folder / layout.SUMMARY).exists()
    if is_final or not (state := checkpoint.read_state(folder / layout.CHECKPOINT)):
        require(path.exists(), f"{folder} has no model and no checkpoint yet")
        return read(path).from_run(folder, config)

    name = next(iter(state["parts"]))  # the model's network is saved first
    label = {
        "step": state["counters"]["global_step"],
        "attributes": state.get("attributes") or plain_state.of_part(state.get("numbers", {}), name),
        "lineage": config.get("lineage"),
        "reward_statistics": plain_state.reward_statistics_in(state),
    }
    weights = _plain(serialization.decode(state["parts"][name]))
    return Model(folder / layout.CHECKPOINT / layout.STATE, weights, label, None, {}).from_run(folder, config)


def _snapshot_path(folder: Path, name: str) -> Path:
    with contextlib.suppress(ValueError):
        name = f"{float(name.replace(',', '')):.0f}"  # as in 1e6 or 4,096
    path = folder / layout.SNAPSHOTS / f"{name.lower()}{layout.SUFFIX}"
    require(path.is_file(), f"there is no {path}; --snapshot takes a step or best, from --save-every or --eval-every")
    return path


def describe(model: Model) -> str:
    """Which of a run's models it is, in words."""
    kind = {layout.CHECKPOINT: "checkpoint", layout.SNAPSHOTS: "snapshot"}.get(model.path.parent.name)
    return f"the {kind} from step {model.label['step']:,}" if kind and "step" in model.label else "the model"


# The code that trained a model


def installed_script(algorithm: str) -> Path:
    """By path: an import by name would prefer a downloaded file of that name in the current folder."""
    return Path(__file__).parents[2] / f"{SCRIPTS[algorithm]}.py"


def is_stock(player: str | None) -> bool:
    """Whether that `script_code.player` hash is of a released or an installed script."""
    installed = (script_code.player(installed_script(algorithm).read_bytes()) for algorithm in SCRIPTS)
    return player in migrations.PLAYERS or player in installed


def sources_of(model: Model) -> script_code.Sources:
    """Of the versions that its run folder keeps of the script and its modules, those that made the model; or none."""
    if model.script and model.script.is_file():
        for step in (model.label.get("step"), None):  # it may have been saved again after an edit
            sources = script_code.collect(model.script, model.flags["env_id"], step=step)
            if model.label.get("player") in (None, script_code.player(sources[model.script.name])):
                return sources
    return {}


# Putting a model into a network


def require_made_for(model: Model, algorithm: str, env_id: str) -> None:
    """A copy's model may serve the original script, and the reverse."""
    require(
        model.algorithm == algorithm or not {model.algorithm, algorithm} <= SCRIPTS.keys(),
        f"{model.path} is a {str(model.algorithm).upper()} model, not a {algorithm.upper()} one",
    )
    trained_on = model.flags.get("env_id", env_id)
    require(
        ids.identify(trained_on) == ids.identify(env_id),
        f"{model.path} was trained on another environment, {trained_on}, not {env_id}; change --env-id",
    )


def require_our_frame_skip(model: Model, env_id: str) -> None:
    """CleanRL's wrappers skip 4 frames on top of the 4 that an `ALE/*-v5` id skips itself."""
    require(
        model.label or not re.fullmatch(r"(?i)(ale_py:)?ALE/\w+-v5", env_id),
        f"{model.path} is a model of CleanRL's, which steps {env_id} 16 frames at a time where this steps 4, so play "
        "it in CleanRL. If it trained on *NoFrameskip-v4, give that id, or -v0 for sticky actions",
    )


def load_into(network: nn.Module, model: Model) -> None:
    found, wanted = _shapes(model.weights), _shapes(network.state_dict())
    for name in wanted | found:
        require(
            found.get(name) == wanted.get(name),
            f"{model.path} is from another network, or an environment with other actions: "
            f"{name} is {found.get(name, 'absent')}, not {wanted.get(name, 'absent')}",
        )
    weights = _plain(model.weights)
    network.load_state_dict({name: weights[name.replace(_COMPILED, "")] for name in network.state_dict()})
    # Parameters only, since a buffer that is a mask may hold infinity.
    require(checkpoint.is_finite(list(network.parameters())), f"{model.path} holds weights that are not finite")


def _shapes(state: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in _plain(state).items()}


def for_playing(network: nn.Module, model: Model) -> nn.Module:
    """`network` as the model's was when it was saved: its weights, and the attributes that training changed."""
    load_into(network, model)
    plain_state.restore({"network": network}, model.label.get("attributes", {}))
    return network.eval()


def build(network_class: Callable[..., nn.Module], envs: Any, model: Model) -> nn.Module:
    """`network_class(envs)` with the model's weights, for CleanRL's `evaluate` functions.

    A parameter that is named after a flag gets the value that the model was trained with, and `args` gets them all.
    """
    known = model.flags | {"args": SimpleNamespace(**model.flags)}
    _, *parameters = inspect.signature(network_class).parameters
    with seeding.seeded(0):
        return for_playing(network_class(envs, **{name: known[name] for name in parameters if name in known}), model)


def transfer_into(network: nn.Module, model: Model, fresh: set[str]) -> str:
    """Load the tensors that fit by name and shape, other than the `fresh` ones, and say which were not loaded."""
    own = _plain(network.state_dict())
    fitting = {name: model.weights[name] for name, _ in _shapes(own).items() & _shapes(model.weights).items()}
    loaded = {name: tensor for name, tensor in fitting.items() if name not in fresh}
    require(
        sum(map(torch.numel, loaded.values())) > 0.001 * sum(map(torch.numel, own.values())),
        f"--transfer: next to nothing in {model.path} fits this network by name and shape",
    )
    load_into(network, model._replace(weights=own | loaded))
    lines = [f"Loaded {len(loaded)} of the network's {len(own)} tensors from {model.path}."]
    for heading, names in {"Left as initialised": own, "Not used from the model": model.weights}.items():
        if rest := [name for name in names if name not in loaded]:
            lines.append(f"{heading}: {', '.join(rest)}")
    return "\n".join(lines)
