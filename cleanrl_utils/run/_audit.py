"""Trials before training, which refuse the edits that would otherwise give a wrong result without a word."""

import contextlib
import copy
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from cleanrl_utils import config, contract, seeding
from cleanrl_utils.errors import RunError, Stopped, UsageError, require
from cleanrl_utils.evals import act, finite_outputs, playing
from cleanrl_utils.storage import serialization
from cleanrl_utils.system.console import first_line


def require_fit_flags(args: Any) -> None:
    contract.require_flags(args, *contract.Flags.__annotations__)
    require(args.resume is None, "--resume would be ignored; begin train with `args = config.with_saved_flags(args)`")
    for name, value in config.typed_flags(type(args), config.plain_flags(args)).items():
        given = getattr(args, name)
        require(
            type(given) is type(value) or isinstance(given, list | tuple | np.generic) or name in config.FREE_FLAGS,
            f"{config.flag(name)} is a {type(given).__name__}, which a resume would read back as text; "
            "use numbers, text, paths, enums, or tuples of those",
        )


def require_fit_games(envs: Any, count: int) -> None:
    require(
        isinstance(envs, gym.vector.VectorEnv) and envs.num_envs == count,
        "make_envs must return a Gymnasium vector environment with one game per seed",
    )
    require(
        envs.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.SAME_STEP,
        "make_envs must give games that reset in the same step, or each reset would pass for a transition; "
        "pass autoreset_mode=gym.vector.AutoresetMode.SAME_STEP",
    )


def network_first(parts: dict[str, Any], network: nn.Module | None, shapes: Any) -> dict[str, Any]:
    """`parts` in the order of a checkpoint, once it is sure that `enjoy` can build the network again."""
    name = next((name for name, part in parts.items() if getattr(part, "_orig_mod", part) is network), "")
    require(name, "pass run.start the first network that run.make_network gave, since that one is saved and played")
    require(
        shapes_of(parts[name]) == shapes,
        f"{name} was changed after make_network, so its model could not be loaded again; make the change there",
    )
    return {name: parts[name]} | parts


def shapes_of(network: nn.Module) -> dict[str, Any]:
    return {name.replace("_orig_mod.", ""): getattr(value, "shape", 0) for name, value in network.state_dict().items()}


@contextlib.contextmanager
def explaining(script: Any) -> Iterator[None]:
    """Turns the failure of a trial into a refusal."""
    try:
        yield
    except Stopped:  # the first checkpoint will see it
        pass
    except (UsageError, RunError):
        raise
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == script.__file__]
        where = f" in {frames[-1].name}, line {frames[-1].lineno}" if frames else ""
        raise UsageError(
            f"this agent could not be evaluated: {type(error).__name__}{where}: {first_line(error)}\n"
            "make_policy must act for any number of games, and keep any memory itself; see docs/architecture.md."
        ) from None


class Trial:
    """A few steps of the policy on made-up observations, which leave no trace."""

    def __init__(self, script: Any, args: Any, network: nn.Module, envs: Any) -> None:
        self.script, self.args, self.network = script, args, network
        self.space = copy.deepcopy(envs.single_observation_space)
        self.held: dict[str, Tensor] = {}  # what the network held after the first step, beside its parameters

    def outputs(self, *counts: int, disturb: str = "") -> list[Any]:
        """All that the layers compute in a step with each of these numbers of games."""
        outputs: list[Any] = []

        def note(_layer: nn.Module, _inputs: Any, output: Any) -> None:
            outputs.extend(leaf.float().cpu().numpy().tobytes() for leaf in _tensors(output))

        with playing(self.network) as device, nn.modules.module.register_module_forward_hook(note):
            seeding.seed_everything(0, device)
            self.space.seed(0)
            policy = self.script.make_policy(self.args, self.network, list(range(counts[0])))
            for step, count in enumerate(counts):
                obs = np.array([self.space.sample() for _ in range(count)])
                if obs.dtype.kind == "f":
                    obs = obs.clip(-1, 1)  # its bounds may be the largest floats
                with torch.compiler.set_stance("force_eager"):
                    act(
                        policy,
                        torch.from_numpy(obs).to(device),
                        np.arange(counts[0])[-count:],
                        np.full(count, not step),
                    )
                if not step:
                    self.held = _held(self.network)
                    if disturb:
                        self.held[disturb].add_(1)
        return outputs

    def require_finite(self) -> None:
        with finite_outputs():
            self.outputs(2)

    def require_no_memory_in_the_network(self) -> None:
        """A tensor is per game if its shape follows their number, and a memory if the next step depends on it."""
        self.outputs(3)
        others, plain = self.held, self.outputs(2, 2)
        for name, tensor in self.held.items():
            require(
                tensor.shape == others.get(name, tensor).shape or self.outputs(2, 2, disturb=name) == plain,
                f"the network carries `{name}` from one step to the next, which evaluation's games would mix up; "
                "pass it through forward, and keep it per game in make_policy",
            )

    def require_memory_to_be_passed(self) -> None:
        """An argument that the policy never gives is a memory if the network takes its own last result for it."""
        calls, signature = [], inspect.signature(self.network.forward)
        with self.network.register_forward_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            self.outputs(3, 2)
        for positional, named, result in calls[-1:]:
            given = signature.bind(*positional, **named).arguments
            for name, parameter in signature.parameters.items():
                if parameter.default is None and given.get(name) is None and isinstance(result, tuple):
                    require(
                        not self._depends_on(given, name, result[-1]),
                        f"make_policy never passes `{name}` to the network, so it would be evaluated without its "
                        "memory; keep that per game in make_policy",
                    )

    def _depends_on(self, given: dict[str, Any], name: str, value: Any) -> bool:
        with playing(self.network) as device, contextlib.suppress(Exception):  # it takes no such thing
            seeding.seed_everything(0, device)
            without = self.network(**given)[0]
            seeding.seed_everything(0, device)
            first = self.network(**given | {name: value})[0]
            return first.shape == without.shape and first.dtype == without.dtype and not torch.equal(first, without)
        return False


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in serialization.leaves(value) if isinstance(leaf, Tensor)]


def _held(network: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, module in network.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if name not in ("_parameters", "_buffers")
        for tensor in _tensors(value)
    }
