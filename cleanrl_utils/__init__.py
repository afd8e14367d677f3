"""What the training scripts share: everything that adapts, stores, measures, speeds up or publishes.

docs/architecture.md has the map.
"""

from cleanrl_utils import _released

_released.install()
