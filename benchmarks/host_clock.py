"""One script's host time, measured in this process. `host_time.py` runs it, on today's code and on a release's.

The script takes its path for CUDA graphs, on real games. The clock stops while the emulators or a captured function
run, a graph's launch is empty, and frames are not really copied on the device. Frames are really staged for it.
"""

import contextlib
import copy
import functools
import json
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks import scripts
from cleanrl_utils import accelerate, ring
from cleanrl_utils.run import Run

DEVICE = torch.device("cpu", 0)
WINDOW = 256  # vector steps, which is one of PPO's iterations


class Clock:
    def __init__(self) -> None:
        self.paused = 0.0
        self.marks: list[float] = []  # one for each vector step

    def pausing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = function(*args)
            self.paused += time.perf_counter() - began
            return result

        return timed


def after(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    original = getattr(owner, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        action(self)

    setattr(owner, name, method)


def empty_the_device(clock: Clock) -> None:
    def skip_for_frames(name: str, instead: Callable[..., Any]) -> None:
        real = getattr(Tensor, name)

        def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            is_frames = self.dtype is torch.uint8 and self.dim() > 2
            return instead(self, *args) if is_frames else real(self, *args, **kwargs)

        setattr(Tensor, name, method)

    skip_for_frames("copy_", lambda self, source: self)
    skip_for_frames("__setitem__", lambda self, where, source: self[where])
    skip_for_frames("index_select", lambda self, _, rows: self.new_empty((len(rows), *self.shape[1:])))
    skip_for_frames("to", lambda self, kind, *rest: torch.empty_like(self) if kind == DEVICE else self.float())
    Tensor.lerp_ = lambda self, *_: self  # type: ignore[method-assign]  # a target network's arithmetic
    graph = type("Graph", (), {"replay": lambda self: None})
    cuda = {"Stream": object, "CUDAGraph": graph, "synchronize": lambda: None, "is_available": lambda: False}
    cuda["mem_get_info"] = lambda device: (10**11, 10**11)
    vars(torch.cuda).update(cuda, stream=contextlib.nullcontext, graph=lambda *_, **__: contextlib.nullcontext())

    capture: Any = accelerate.Accelerator.capture

    def capture_brief(self: Any, function: Any) -> Any:
        @functools.wraps(function)
        def brief(*inputs: Any) -> Any:  # a large minibatch is cut short, since it is not timed
            return function(*tree_map_only(Tensor, lambda x: x[:2] if len(x) > 1024 else x, inputs))

        return capture(self, clock.pausing(brief))

    accelerate.Accelerator.capture = capture_brief  # type: ignore[method-assign]
    after(accelerate.Accelerator, "__init__", lambda self: vars(self).update(device=DEVICE, graphs=True))
    if hasattr(accelerate, "_transfer"):
        from cleanrl_utils.accelerate import _trace

        _trace.LIBRARIES |= {"__main__", "benchmarks"}  # a graph is to watch the script, and not this clock
        ring.FrameRing.confirm = lambda *_: None  # type: ignore[method-assign]  # it ends in the warm-up
        vars(accelerate._transfer)["on_host"] = lambda tensor: not tensor.untyped_storage().resizable()
    else:
        take_version_1_down_its_cuda_path()


def take_version_1_down_its_cuda_path() -> None:
    """It asks for `device.type` in three places."""

    def upload(array: Any, device: object) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array)) if isinstance(array, np.ndarray) else array
        if tensor.dtype is torch.uint8 and tensor.untyped_storage().resizable():  # frames that are there already
            return tensor
        return tensor.clone().to(DEVICE)  # the copy stands for `pin_memory`

    vars(accelerate)["upload"] = vars(ring)["upload"] = upload
    ring.FrameRing.stacks = ring.FrameRing.__getitem__  # type: ignore[assignment]
    accelerate.Accelerator.release_cores = lambda self: None  # type: ignore[method-assign]


def play_ahead(envs: Any, twin: Any, clock: Clock) -> None:
    """`envs` gets its emulators' results from `twin`, which plays a window at a time, at random.

    Beside a GPU the host has a core to itself. On a few cores, emulating between steps would empty its caches.
    """
    results: deque[Any] = deque()
    receive = twin.pool._recv

    def record() -> Any:
        results.append(copy.deepcopy(result := receive()))
        return result

    def replay() -> Any:
        for _ in range(0 if results else WINDOW):
            twin.step(twin.action_space.sample())
        return results.popleft()

    twin.pool._recv = record
    twin.reset()
    twin.action_space.seed(0)
    envs.pool._reset = envs.pool._send = lambda _: None
    envs.pool._recv = clock.pausing(replay)


def main() -> None:
    name, windows, games, out = sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
    clock, script = Clock(), scripts.load(name)
    torch.set_num_threads(1)
    empty_the_device(clock)
    make_envs = script.make_envs

    def make_untimed_envs(*args: Any) -> Any:
        envs = make_envs(*args)
        if games == "live":
            envs.pool._send, envs.pool._recv = clock.pausing(envs.pool._send), clock.pausing(envs.pool._recv)
        else:
            play_ahead(envs, make_envs(*args), clock)
        return envs

    vars(script)["make_envs"] = make_untimed_envs
    after(Run, "log_episodes", lambda _: clock.marks.append(time.perf_counter() - clock.paused))
    num_envs = script.Args().num_envs
    settings = {"total_timesteps": (windows + 2) * WINDOW * num_envs, "run_dir": str(out.with_suffix(""))}
    flags = scripts.flags_of(script, **settings, learning_starts=64, buffer_size=4000, start_e=0.01)
    script.train(script.Args(**flags))
    times = np.diff(clock.marks[2 * WINDOW - 1 :: WINDOW]) / WINDOW
    out.write_text(json.dumps({"num_envs": num_envs, "seconds": times.tolist()}))


if __name__ == "__main__":
    main()
