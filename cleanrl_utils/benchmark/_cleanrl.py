"""The flags of CleanRL's sweep command that are spelled otherwise here."""

from collections.abc import Sequence

from cleanrl_utils.cli import FALSE
from cleanrl_utils.errors import require

# For each: the values that ask for what happens here anyway, and what to do in place of any other.
REPLACED = {
    "--auto-tag": (FALSE, "each run records its git commit in config.json; for wandb tags, export WANDB_TAGS"),
    "--slurm-ntasks": (("1",), "a job is one task; for several GPUs, put torchrun in --command and set --slurm-gpus"),
    "--slurm-nodes": (("1",), "a job has one node; --workers limits how many jobs run at once"),
    "--slurm-total-cpus": ((), "give the cores of each job as --slurm-cpus"),
    "--slurm-template-path": ((), "use --slurm or --slurm-partition, and the other --slurm flags in --help"),
}


def translated(argv: Sequence[str]) -> list[str]:
    words, waiting = [], list(argv)
    while waiting:
        word = waiting.pop(0)
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        if name in REPLACED:
            value = value if equals or not waiting or waiting[0].startswith("--") else waiting.pop(0)
            harmless, advice = REPLACED[name]
            require(value.lower() in harmless, f"CleanRL's {name} is not needed here: {advice}")
        elif name != "--no-auto-tag":
            words.append(f"--slurm-gpus{equals}{value}" if name == "--slurm-gpus-per-task" else word)
    return words
