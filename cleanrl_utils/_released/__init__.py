"""Keeps every import path and name of a release working. The module beside this one adapts old calls to new code."""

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
    "accelerate:Graphed": "accelerate.cuda_graphs",
    "accelerate:upload": "accelerate._transfer",
    "config:FORMAT_VERSION": "storage._layout",
    "config:LIBRARIES": "_released.adapters",
    "config:describe": "storage.run_folder:_describe",
    "config:read": "storage._layout:read_config",
    "envs.ids:game_name": "_released.adapters",
    "run:Envs": "_released.adapters",
    "run.progress:say": "system._console",
    "run.tracking:EPISODES": "storage._layout",
    "run.tracking:EVENTS": "storage._layout",
    "run.tracking:WandbMirror": "run._wandb",
    "run.tracking:log_files": "_released.adapters",
    "scores:SOURCES": "_released.adapters",
    "scores:normalize": "_released.adapters",
    "storage.models:build": "_released.adapters",
}

# Models of release 66af77f carry these digests of its scripts' playing code, and today's scripts play them.
PLAYERS = {
    "69202c386667b6ad",
    "b6dec0fe7e072496",
    "81406a62a1d07a9b",
    "bd682dc0247cb358",
    "1344d2d10f5d3fc0",
    "c9f959a3a6ad9967",
}

# What a model from before one of these flags was trained with, where that is not the flag's default.
FORMER_FLAGS = {"grey_first": False}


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
