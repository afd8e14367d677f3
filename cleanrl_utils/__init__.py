"""What the training scripts share: everything that adapts, stores, measures, speeds up or publishes.

docs/architecture.md has the map.
"""

from cleanrl_utils import _released

__version__ = "0.3.0"

# The project's scripts, by the name that each gives to `Run`. The build, `enjoy`, tests and benchmarks all read this.
SCRIPTS = {
    "dqn": "dqn_atari",
    "pqn": "pqn_atari",
    "rainbow": "rainbow_atari",
    "ppo": "ppo_procgen",
    "ppo_lstm": "ppo_procgen_lstm",
}

_released.install()
