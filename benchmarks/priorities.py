"""What priorities cost Rainbow's replay: the time to draw and update a batch, and the bytes of a transition."""

import argparse
import time
from typing import Any

import numpy as np
import torch

import dqn_atari
import rainbow_atari
from benchmarks import measure
from cleanrl_utils.ring import Ring
from cleanrl_utils.system import markdown

GAMES = 1000  # at once, to fill the buffer quickly
SHAPE = (4, 1, 1)  # frames of one pixel: they cost the same with priorities as without
CPU = torch.device("cpu")


def held_bytes(replay: Any) -> int:
    """Of every array that the buffer's rings own."""
    rings = [part for part in vars(replay).values() if isinstance(part, Ring)]
    arrays = [value for ring in rings for value in vars(ring).values() if hasattr(value, "nbytes")]
    return sum(array.nbytes for array in arrays if getattr(array, "base", None) is None)


def measured(size: int, batches: int) -> list[str]:
    replay = rainbow_atari.ReplayBuffer(rainbow_atari.Args(buffer_size=size, num_envs=GAMES), SHAPE, CPU)
    plain = dqn_atari.ReplayBuffer(dqn_atari.Args(buffer_size=size, num_envs=GAMES), SHAPE, CPU)
    obs, no = np.zeros((GAMES, *SHAPE), np.uint8), np.zeros(GAMES, bool)
    replay.begin(obs)
    while replay.steps.count < 1.5 * size:  # so that it has wrapped around
        replay.add(no, no, no, no, obs, {})
    replay.prioritize(replay.oldest + np.arange(len(replay)), np.random.exponential(size=len(replay)))
    replay.priorities.draw(1)

    def microseconds(other_work: np.ndarray) -> str:
        times = []
        for losses in np.random.exponential(size=(batches, 1, 32)):
            other_work += 1
            start = time.perf_counter()
            replay.prioritize(replay.priorities.draw((1, 32)), losses)
            times.append(time.perf_counter() - start)
        return f"{np.median(times) * 1e6:.0f}"

    warm, cold = microseconds(np.zeros(0)), microseconds(np.zeros(8_000_000))  # 64 MB empty the caches
    return [f"{size:,}", warm, cold, f"{(held_bytes(replay) - held_bytes(plain)) / size:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--batches", type=int, default=1000)
    args = parser.parse_args()
    if args.batches < 1 or min(args.sizes) < 10 * GAMES:
        parser.error(f"--batches must be 1 or more, and --sizes {10 * GAMES} or more")
    np.random.seed(1)
    header = ["Transitions", "Draw and update 32: median µs", "With emptied caches", "Bytes a transition, beyond DQN's"]
    rows = [measured(size, args.batches) for size in args.sizes]
    print(f"{measure.hardware('cpu')}.\n\n{markdown.table(header, rows)}")


if __name__ == "__main__":
    main()
