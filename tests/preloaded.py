"""What the server of `forks.py` imports once. The Hub's client is not here, since it reads variables on import."""

import gc
import importlib

from cleanrl_utils.envs import procgen

procgen.load_qt()
for name in ("torch._dynamo", "torch.utils.tensorboard", "ale_py", "envpool", "stable_baselines3", "tyro", "seaborn"):
    importlib.import_module(name)
gc.freeze()
