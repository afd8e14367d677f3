"""Around every call of an environment: the place where a fault or a signal leaves the agent's state sound."""

import contextlib
import operator
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from cleanrl_utils.errors import EnvironmentFailed, Stopped, UsageError
from cleanrl_utils.system import signals
from cleanrl_utils.system.console import first_line


def guarded(envs: Any, env_id: str, stops_at_once: bool = True) -> Any:
    """`envs` itself, whose `reset` and `step` now raise `EnvironmentFailed` or `Stopped`, and never give NaN."""
    call_env: Any = signals.interruptible if stops_at_once else operator.call

    def guard(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(*inputs: Any, **options: Any) -> Any:
            try:
                result = call_env(method, *inputs, **options)
            except (Stopped, UsageError, EnvironmentFailed):
                raise
            except (Exception, SystemExit) as error:
                traceback.print_exception(error)
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise EnvironmentFailed(f"the environment {env_id} failed in {name} ({cause})") from error
            obs = result[0]
            if isinstance(obs, np.ndarray) and obs.dtype.kind == "f" and not np.isfinite(obs).all():
                value = "NaN" if np.isnan(obs).any() else "infinity"
                raise EnvironmentFailed(f"the environment {env_id} gave an observation with {value} in {name}")
            if name == "step" and isinstance(result[1], np.ndarray) and not np.isfinite(result[1]).all():
                raise EnvironmentFailed(f"the environment {env_id} gave a reward that is not finite: {result[1]}")
            return result

        return call

    envs.reset, envs.step = guard(envs.reset, "reset"), guard(envs.step, "step")
    return envs


def closing(envs: Any, stack: contextlib.ExitStack) -> Any:
    """Have `stack` close `envs`. One that has failed often fails again there, which must not hide the first cause."""

    def close(_kind: object, error: BaseException | None, _traceback: object) -> None:
        with contextlib.suppress(Exception) if error or signals.received() else contextlib.nullcontext():
            envs.close()

    stack.push(close)
    return envs
