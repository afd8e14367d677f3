"""Keeps every import path and name of a release working. The modules beside this one adapt old calls to new code."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGE = "cleanrl_utils."

# Where each module, or each `module:name`, is now.
MOVED = {
    "checkpoint": "storage.checkpoint",
    "cuda_graphs": "accelerate.cuda_graphs",
    "files": "system.files",
    "jobs": "benchmark.jobs",
    "machine": "system.machine",
    "markdown": "system.markdown",
    "model_card": "huggingface.model_card",
    "models": "storage.models",
    "progress": "run.progress",
    "run_folder": "storage.run_folder",
    "signals": "system.signals",
    "slurm": "benchmark.slurm",
    "stats": "scores.stats",
    "tracking": "run.tracking",
    "trust": "storage.trust",
    "window": "enjoy.window",
    "evals.dqn_eval": "_released.dqn_eval",
    "evals.ppo_eval": "_released.ppo_eval",
    "config:FORMAT_VERSION": "storage._records",
    "config:LIBRARIES": "storage._provenance",
    "config:describe": "storage._provenance",
    "config:read": "storage._records:read_config",
    "enjoy:find_script": "_released.functions",
    "enjoy:report": "_released.functions",
    "enjoy:settings_for": "_released.functions",
    "envs.ids:game_name": "_released.functions",
    "run:Envs": "_released.methods",
    "run.progress:say": "system._console",
    "run.tracking:EPISODES": "storage._layout",
    "run.tracking:EVENTS": "storage._layout",
    "run.tracking:log_files": "_released.functions",
    "scores:SOURCES": "_released.functions",
    "scores:normalize": "_released.functions",
    "storage.models:build": "_released.scripts",
}


class _Alias:
    """Loads an old path as the very module that it has become."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(PACKAGE + MOVED[module.__name__.removeprefix(PACKAGE)])


class _Forwarding(SourceFileLoader):
    """Loads a module that names have left, and has it fetch them from where they went."""

    def exec_module(self, module: ModuleType) -> None:
        def fetch(name: str) -> Any:
            home = MOVED.get(f"{module.__name__.removeprefix(PACKAGE)}:{name}")
            if home is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            path, _, new_name = home.partition(":")
            return getattr(importlib.import_module(PACKAGE + path), new_name or name)

        super().exec_module(module)
        vars(module)["__getattr__"] = fetch


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(PACKAGE):
            return None
        inner, alias = name.removeprefix(PACKAGE), _Alias()
        if inner in MOVED:
            return ModuleSpec(name, alias)  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if any(old.startswith(f"{inner}:") for old in MOVED) else None
        if spec and spec.origin:
            spec.loader = _Forwarding(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
