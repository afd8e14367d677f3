"""All that the package knows about a training script. docs/architecture.md explains it.

A script defines four names, and passes its `globals()` to `Run`:

- `Args`: a dataclass with defaults, which has the fields of `Flags`.
- `make_envs(args, seeds, video_name=None)`: a vector environment with one environment per seed, which resets in
  the same step and reports each whole episode in `infos["episode"]`.
- `make_network(args, envs)`: the module whose weights are the model.
- `make_policy(args, network, seeds)`: a `Policy` for new episodes, one per seed.

It may also define `check(args)`, which a sweep calls before its first run, and `show_outputs(network, outputs)`, which
tells `enjoy --inspect` what to show of the network's outputs.
"""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeAlias, TypeVar

import numpy as np

from cleanrl_utils.errors import require

if TYPE_CHECKING:  # reports need no torch, which takes seconds to import
    from torch import Tensor

_T = TypeVar("_T")
FREE = object()

Free: TypeAlias = Annotated[_T, FREE]
"""Marks a flag that does not change learning, as in `log_every: Free[int] = 1000`.

It may change on a resume, and does not make another experiment in a report.
"""


class Policy(Protocol):
    """How an agent acts in evaluation and in `enjoy`. Any memory belongs here, indexed by environment."""

    def __call__(self, obs: "Tensor", games: np.ndarray, firsts: np.ndarray, /) -> "np.ndarray | Tensor":
        """An action for each row of `obs`, which is on the network's device.

        `games` gives each row's index in `seeds`; an environment whose episode is over has no row. `firsts` is true
        where the row starts an episode or a life. Where `own.Adapted` knows the legal actions, and only there, they
        are passed too, as a boolean tensor named `masks`.
        """


class Flags(Protocol):
    """The fields of `Args` that the package reads.

    Where a script has them, it also reads `save_every`, `transfer`, `public` and `eval_deterministic`; `env_backend`,
    `eval_epsilon` and the fields of `atari.Protocol` (Atari); and `distribution_mode`, `num_levels` and `start_level`
    (Procgen). It checks the ranges of `gamma` and `learning_rate`.
    """

    exp_name: str
    seed: int
    env_id: str
    num_envs: int
    total_timesteps: int

    cuda: bool
    torch_deterministic: bool
    precision: str | None
    compile: bool
    cuda_graphs: bool

    track: bool
    wandb_project_name: str
    wandb_entity: str | None
    capture_video: bool

    save_model: bool
    upload_model: bool
    hf_entity: str
    load_model: str | None

    run_dir: str | None
    resume: str | None
    checkpoint_minutes: float
    eval_every: int | None
    eval_episodes: int


def checked_script(names: Mapping[str, Any]) -> SimpleNamespace:
    """A script's global names, checked for those that the package needs."""
    require("__file__" in names, "a run keeps a copy of its script, so the script has to be a file")
    missing = ", ".join(name for name in ("Args", "make_envs", "make_network", "make_policy") if name not in names)
    require(not missing, f"{Path(names['__file__']).name} does not define {missing}; see docs/architecture.md")
    return SimpleNamespace(**names)


def require_flags(args: Any, *needed: str) -> None:
    """Stop with an error if `args` lacks a field that is `needed`."""
    missing = ", ".join(name for name in needed if not hasattr(args, name))
    require(not missing, f"Args lacks {missing}, which cleanrl_utils reads; copy those fields from one of the scripts")
