"""Counts the floating-point operations in one step of a script with replay, as its matrix products and convolutions.

python -m benchmarks.arithmetic bbf_atari.py --preset laptop
"""

import contextlib
import shlex
import sys
import tempfile
from pathlib import Path

from torch.utils.flop_counter import FlopCounterMode

from benchmarks import scripts
from cleanrl_utils import cli

LEARNING_STARTS = 32


def per_step(command: str) -> float:
    """The difference between two brief runs, so that what happens only once does not count."""
    name, *words = shlex.split(command)
    script, totals = scripts.load(Path(name).stem), []
    for steps in (1, 2):
        brief = f"--no-cuda --num-envs 1 --buffer-size 1000 --learning-starts {LEARNING_STARTS} --total-timesteps"
        with tempfile.TemporaryDirectory() as folder, FlopCounterMode(display=False) as counter:
            args = cli.parse(script.Args, [*words, *brief.split(), str(LEARNING_STARTS + steps), "--run-dir", folder])
            with contextlib.redirect_stdout(sys.stderr):
                script.train(args)
        totals.append(counter.get_total_flops())
    return totals[1] - totals[0]


if __name__ == "__main__":
    print(f"{per_step(shlex.join(sys.argv[1:])) / 1e9:.2f} GFLOP a step")
