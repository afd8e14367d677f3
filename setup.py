"""The part of the build that follows from `cleanrl_utils`: its version, and a module and a command for each script."""

import sys

from setuptools import setup

sys.path.insert(0, ".")
from cleanrl_utils import SCRIPTS, __version__

COMMANDS = {name: name.replace("_", "-") for name in SCRIPTS.values()} | {"ppo": "ppo-gym"}

setup(
    version=__version__,
    py_modules=list(SCRIPTS.values()),
    entry_points={"console_scripts": [f"{command} = {name}:main" for name, command in COMMANDS.items()]},
)
