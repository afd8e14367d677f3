"""Model files: a bare state dict of CPU tensors, read without running pickled code; and a run folder's model."""

import inspect
import json
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from cleanrl_utils import SCRIPTS, seeding
from cleanrl_utils.envs import suites
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import checkpoint, layout, migrations, plain_state, script_code, serialization
from cleanrl_utils.system import files

WITHHELD = "<withheld>"  # an uploaded flag that was not fit to publish
EVALUATION_FLAGS = ("eval_episodes", "eval_epsilon")  # a resume may change them, so a snapshot carries its own


class Model(NamedTuple):
    path: Path
    weights: dict[str, torch.Tensor]
    algorithm: str | None  # None when neither the file's label nor its keys say
    flags: dict[str, Any]  # those it was trained with, as far as they are known

    @property
    def label(self) -> dict[str, Any]:
        """What the file says of itself. It is in the state dict's `_metadata`, which `load_state_dict` passes over."""
        return json.loads(getattr(self.weights, "_metadata", {}).get("", {}).get("onefile_rl", "{}"))

    def from_run(self, config: dict[str, Any]) -> "Model":
        return self._replace(algorithm=config["algorithm"], flags=config["args"] | self.flags)


def path_in(folder: Path, exp_name: str) -> Path:
    return folder / layout.model_name(exp_name)


def save(path: Path, network: nn.Module, algorithm: str, flags: dict[str, Any]) -> None:
    files.write(path, serialized(network, algorithm=algorithm, flags=flags))


def serialized(network: nn.Module, **label: Any) -> bytes:
    weights = _plain(network.state_dict())
    for name, tensor in weights.items():
        require(torch.is_tensor(tensor), f"a model holds tensors only, and {name} is not one; make it a buffer")
        weights[name] = tensor.cpu().contiguous()
    weights._metadata.setdefault("", {})["onefile_rl"] = json.dumps(label)
    return serialization.dump(weights)


def _plain(state: Any) -> Any:
    """Without the prefix that `torch.compile(module)` adds."""
    weights: Any = OrderedDict((name.replace("_orig_mod.", ""), tensor) for name, tensor in state.items())
    weights._metadata = getattr(state, "_metadata", {})
    return weights


def read(path: str | Path) -> Model:
    """A model file, or a run folder's model."""
    path = Path(os.path.expanduser(path))
    if path.is_dir():
        return of_run(path)
    require(path.is_file(), f"there is no model file at {path}")
    content = b""
    try:
        model = Model(path, serialization.load(content := path.read_bytes()), None, {})
        algorithm, flags = model.label.get("algorithm"), dict(model.label.get("flags", {}))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(f"{path} holds pickled objects, which could run code; save a state dict") from None
        is_flax = re.match(rb"(?s)[\x81-\x8f]\xa6params", content)  # a msgpack map
        require(not is_flax, f"{path} holds JAX (Flax) weights, which are not supported; use a PyTorch model")
        raise UsageError(f"{path} is cut short, damaged or not a model file; copy or download it again") from None
    entries = model.weights.items() if isinstance(model.weights, dict) else ()
    require(
        entries and all(isinstance(name, str) and torch.is_tensor(tensor) for name, tensor in entries),
        f"{path} holds something other than a state dict of tensors",
    )
    weights = _plain(model.weights)
    require(not serialization.has_nan(weights), f"{path} holds weights that are not finite")
    return (
        Model(path, weights, algorithm, flags)
        if isinstance(algorithm, str)
        else Model(path, weights, *_cleanrl_s(weights))
    )


def _cleanrl_s(weights: dict[str, torch.Tensor]) -> tuple[str | None, dict[str, Any]]:
    """The algorithm and flags of a file with no label, if it has the keys of one of CleanRL's networks."""
    if "network.0.conv.weight" in weights and "network.5.weight" in weights and "lstm.bias" not in weights:
        scale = len(weights["network.0.conv.weight"]) // 16
        return "ppo", {"model_scale": scale, "pool_head": weights["network.5.weight"].shape[-1] == 32 * scale}
    return "dqn" if "network.9.weight" in weights else "pqn" if "network.13.weight" in weights else None, {}


def of_run(folder: Path, snapshot: str | None = None) -> Model:
    """The `snapshot`; else the final model, or the checkpoint of a run that is unfinished or saved none."""
    config = layout.read_config(folder)
    path = path_in(folder, config["args"]["exp_name"]) if snapshot is None else _snapshot(folder, snapshot)
    is_ours = "written" not in config or path.name in config["written"]["outputs"]
    is_current = snapshot or (is_ours and path.exists() and (folder / layout.SUMMARY).exists())
    if not is_current and (state := checkpoint.read_state(folder / layout.CHECKPOINT)):
        name, label = next(iter(state["parts"])), {"step": state["counters"]["global_step"]}
        label["attributes"] = state.get("attributes") or plain_state.of_part(state.get("numbers", {}), name)
        label["lineage"] = config.get("lineage")
        label["reward_statistics"] = plain_state.reward_statistics_in(state)
        weights = _plain(serialization.decode(state["parts"][name]))
        weights._metadata = {"": {"onefile_rl": json.dumps(label)}}
        return Model(folder / layout.CHECKPOINT / layout.STATE, weights, None, {}).from_run(config)
    require(path.exists(), f"{folder} has no model and no checkpoint yet")
    return read(path).from_run(config)


def _snapshot(folder: Path, wanted: str) -> Path:
    if wanted.lower() == "best":
        path = folder / layout.BEST
        require(path.is_file(), f"{folder} has no best model; a run keeps one when it trains with --eval-every")
        return path
    try:
        step = float(wanted.replace(",", ""))
    except ValueError:
        raise UsageError(f"--snapshot takes a step or best, not {wanted!r}") from None
    steps = layout.snapshot_steps(folder)
    require(steps, f"{folder} has no snapshots by step; a run keeps them when it trains with --save-every")
    nearest = str(sorted(sorted(steps, key=lambda other: abs(other - step))[:5]))[1:-1]
    require(step in steps, f"{folder} has no snapshot from step {wanted}; the nearest are {nearest}")
    return folder / layout.snapshot_name(int(step))


def describe(model: Model) -> str:
    """Which of a run's models it is, in words."""
    kind = {layout.CHECKPOINT: "checkpoint", layout.SNAPSHOTS: "snapshot"}.get(model.path.parent.name)
    return f"the {kind} from step {model.label['step']:,}" if kind and "step" in model.label else "the model"


def installed_script(algorithm: str) -> Path:
    """By path: importing it by name would prefer a downloaded namesake in the current folder."""
    return Path(__file__).parents[2] / f"{SCRIPTS[algorithm]}.py"


def is_stock(player: str | None) -> bool:
    """Whether that digest is of an installed script's playing code, or of a released one's."""
    installed = (script_code.player(installed_script(algorithm).read_bytes()) for algorithm in SCRIPTS)
    return player in migrations.PLAYERS or player in installed


def require_made_for(model: Model, algorithm: str, env_id: str) -> None:
    """A copy's model may serve the original, and the reverse; `load_into` sees whether the tensors fit."""
    require(
        model.algorithm == algorithm or not {model.algorithm, algorithm} <= SCRIPTS.keys(),
        f"{model.path} is a {str(model.algorithm).upper()} model, not a {algorithm.upper()} one",
    )
    trained_on = str(model.flags.get("env_id", env_id))
    require(
        suites.identify(trained_on) == suites.identify(env_id),
        f"{model.path} was trained on another game, {trained_on}, not {env_id}; change --env-id",
    )


def require_our_frame_skip(model: Model, env_id: str) -> None:
    """CleanRL's wrappers skip 4 frames on top of the 4 that an `ALE/*-v5` id skips itself."""
    game = re.fullmatch(r"(?:ale_py:)?ALE/(\w+)-v5", env_id, re.IGNORECASE)
    if game and not model.label:
        raise UsageError(
            f"{model.path} is a model of CleanRL's, which steps {env_id} 16 frames at a time where this steps 4, so "
            f"play it in CleanRL. If it trained on {game[1]}NoFrameskip-v4, give that id, or -v0 for sticky actions"
        )


def sources_of(model: Model, script: Path) -> script_code.Sources:
    """Of the versions that a run folder keeps of its script and modules, those that made the model; or none."""
    for step in (model.label.get("step"), None):  # it may have been saved anew after an edit
        sources = script_code.collect(script, str(model.flags.get("env_id")), step=step)
        if model.label.get("player") in (None, script_code.player(sources[script.name])):
            return sources
    return {}


def load_into(network: nn.Module, model: Model) -> None:
    own, weights = _plain(network.state_dict()), _plain(model.weights)
    strays = sorted(own.keys() ^ weights.keys())
    require(not strays, f"{model.path} is from another algorithm or network: {', '.join(strays[:3])} on one side only")
    for name, tensor in own.items():
        found, wanted = tuple(weights[name].shape), tuple(tensor.shape)
        require(
            found == wanted,
            f"{model.path} is from another network, or a game with other actions: {name} is {found}, not {wanted}",
        )
    learned = _plain(dict(network.named_parameters())).keys() & weights.keys()  # a mask may hold inf
    require(
        checkpoint.is_finite([weights[name] for name in learned]), f"{model.path} holds weights that are not finite"
    )
    network.load_state_dict(dict(zip(network.state_dict(), map(weights.get, own), strict=True)))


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
    wanted = list(inspect.signature(network_class).parameters)[1:]
    with seeding.seeded(0):
        network = network_class(envs, **{name: known[name] for name in wanted if name in known})
    return for_playing(network, model)


def transfer_into(network: nn.Module, model: Model, fresh: set[str]) -> str:
    """Load the tensors that fit by name and shape, other than the `fresh` ones, and say which were not loaded."""
    own = _plain(network.state_dict())
    fitting = {
        name: tensor
        for name, tensor in model.weights.items()
        if name in own and name not in fresh and tensor.shape == own[name].shape
    }
    require(
        sum(map(torch.numel, fitting.values())) > 0.001 * sum(map(torch.numel, own.values())),
        f"--transfer: next to nothing in {model.path} fits this network by name and shape",
    )
    load_into(network, model._replace(weights=own | fitting))
    lines = [f"Loaded {len(fitting)} of the network's {len(own)} tensors from {model.path}."]
    for words, side in {"Left as initialised": own, "Not used from the model": model.weights}.items():
        if rest := [name for name in side if name not in fitting]:
            lines.append(f"{words}: {', '.join(rest)}")
    return "\n".join(lines)
