"""A script's own code: the file and the modules beside it that it imports, and digests that tell versions apart."""

import ast
import functools
import hashlib
import math
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from cleanrl_utils.errors import UsageError
from cleanrl_utils.system import files
from cleanrl_utils.system.console import say

Sources = dict[str, bytes]  # by path from the script's folder, the script first


def collect(script: Path, env_id: str = "", *folders: Path, step: float | None = None) -> Sources:
    """Found by reading the imports, those inside functions too. Nothing is run.

    The module of an id such as `my_game:MyGame-v0` counts as imported. It may also be in one of `folders`.
    In a run folder, `step` asks for the versions that trained that step.
    """
    sources = {script.name: _as_imported(_at(script, step), script.stem)}
    waiting = [(script.parent, _imports(sources[script.name], ()))]
    if ":" in env_id:
        game = _imports(f"import {env_id.partition(':')[0]}".encode(), ())
        waiting += [(root, game) for root in (script.parent, *folders)]
    for root, modules in waiting:
        if any(root.glob("*.dist-info")):  # an installed script lies among libraries
            continue
        for module in modules:
            for path in (Path(*module, "__init__.py"), Path(*module).with_suffix(".py")):
                if module[0] != "cleanrl_utils" and path.as_posix() not in sources and (root / path).is_file():
                    sources[path.as_posix()] = source = _as_imported(_at(root / path, step), ".".join(module))
                    waiting.append((root, _imports(source, path.parent.parts)))
    return sources


def _at(path: Path, step: float | None) -> Path:
    return next((version for until, version in earlier_versions(path) if until >= step), path) if step else path


def _as_imported(path: Path, name: str) -> bytes:
    """A process that trains again after an edit, as in a notebook, still runs the module that it first imported."""
    source, spec = path.read_bytes(), getattr(sys.modules.get(name), "__spec__", None)
    if spec and spec.origin == str(path.absolute()) and vars(spec).setdefault("first_source", source) != source:
        say(f"warning: {path} has been edited since it was imported, so the former version counts; restart Python.")
        return spec.first_source
    return source


@functools.lru_cache(64)  # most runs of a study hold the same files
def _parsed(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # running the file will say so
        return ast.Module([ast.Constant(source)], [])  # type: ignore[list-item]


@functools.lru_cache(64)
def _imports(source: bytes, package: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Each name that may be a module, and each of its parents. Text such as "my_game:MyGame" names one too."""
    names = []
    for node in ast.walk(_parsed(source)):
        if isinstance(node, ast.Import):
            names += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names += [(*base, *(node.module.split(".") if node.module else ()), alias.name) for alias in node.names]
        elif isinstance(node, ast.Constant) and (entry_point := re.fullmatch(r"([\w.]+):\w+", str(node.value))):
            names.append(tuple(entry_point[1].split(".")))
    return [name[:end] for name in names for end in range(1, len(name) + 1)]


def elsewhere(sources: Sources, env_id: str) -> dict[str, str]:
    """Digests of the loaded modules that are neither among `sources` nor installed, as on `PYTHONPATH`."""
    own = {name.partition("/")[0].removesuffix(".py") for name in sources} | {"cleanrl_utils", *sys.stdlib_module_names}
    environment = {env_id.partition(":")[0].partition(".")[0]} if ":" in env_id else set()
    script = {name[0] for source in sources.values() for name in _imports(source, ()) if name}
    found = {}
    for kind, packages in {"script": script - environment - own, "environment": environment - own}.items():
        modules = (module for name, module in sorted(sys.modules.items()) if name.partition(".")[0] in packages)
        paths = [path for module in modules if (path := vars(module).get("__file__")) and "-packages" not in path]
        if code := [Path(path).read_bytes() for path in paths if path.endswith(".py") and Path(path).is_file()]:
            found[kind] = digest(*code)
    return found


def write(sources: Sources, folder: Path) -> None:
    for name, source in sources.items():
        files.write(folder / name, source)


def signed(sources: Sources) -> list[bytes]:
    """What `trust` is given. A module counts under its own name only, so that it cannot stand in for a library."""
    return [name.encode() + b"\0" + source if i else source for i, (name, source) in enumerate(sources.items())]


def earlier_versions(path: Path) -> list[tuple[int, Path]]:
    """Those that a run keeps of a file that was edited, each after the step until which it trained."""
    pattern = re.escape(path.stem) + r"\.before-step-(\d+)(?:-(\d+))?\.py"
    matches = {other: re.fullmatch(pattern, other.name) for other in path.parent.iterdir()}
    found = sorted((int(match[1]), int(match[2] or 1), other) for other, match in matches.items() if match)
    return [(step, other) for step, _, other in found]


def stages(script: Path, env_id: str) -> list[float]:
    """The last step of each stretch that a run trained with one version of its code."""
    edits = {step for name in collect(script, env_id) for step, _ in earlier_versions(script.parent / name)}
    return [*sorted(step for step in edits if step), math.inf]


def every_version(script: Path, env_id: str) -> list[str]:
    """The names of all the code that a run folder keeps."""
    names = {name for step in stages(script, env_id) for name in collect(script, env_id, step=step)}
    earlier = (path for name in names for _, path in earlier_versions(script.parent / name))
    return [*names, *(path.relative_to(script.parent).as_posix() for path in earlier)]


@functools.lru_cache(64)
def digest(*sources: bytes) -> str:
    """The same for two versions that differ only in comments, docstrings or layout."""
    return _sha("\0".join(_spelled(_parsed(source)) for source in sources))[:8]


@functools.lru_cache(64)
def player(script: bytes, roots: tuple[str, ...] = ("make_network", "make_envs", "make_policy")) -> str | None:
    """A digest of the code that plays a model: the contract's functions, and all that they name in the script.

    None for a script that defines none of those `roots`.
    """
    definitions: dict[str, list[ast.AST]] = defaultdict(list)
    for node in _parsed(script).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name].append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                origin = f"{getattr(node, 'module', '')} {alias.name}"
                definitions[alias.asname or alias.name.partition(".")[0]].append(ast.Constant(origin))
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for name in _names(*(node.targets if isinstance(node, ast.Assign) else [node.target])):
                definitions[name].append(node)
    if definitions.keys().isdisjoint(roots):
        return None
    reached = set(roots)
    while more := _names(*(node for name in reached for node in definitions[name])) - reached - {"Args"}:
        reached |= more
    code = "".join(_spelled(node) for name in sorted(reached) for node in definitions[name])
    return _sha(code)[:16]


def _names(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _spelled(node: object) -> str:
    """As `ast.dump`, but without docstrings, or the empty fields that differ between versions of Python."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.AST):
        fields = (f"{name}={_spelled(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
        return f"{type(node).__name__}({' '.join(fields)})"
    return "".join(map(_spelled, node)) if isinstance(node, list) else ascii(node)


def _sha(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Imported:
    """The script, run as a `module`. Inside `with`, the modules beside it, and the games that they register, are
    those of `sources`.
    """

    def __init__(self, script: Path, sources: Sources) -> None:
        beside = dict(list(sources.items())[1:])
        self._names = {Path(name).parts[0].removesuffix(".py") for name in beside}
        self._folder, self._set_aside = os.getcwd(), dict[str, ModuleType]()
        self._games: dict[str, Any] = {}
        # The user's own files serve if they are still the same, since a game may read data that lies beside them.
        if not beside or not all(Path(name).is_file() and Path(name).read_bytes() == beside[name] for name in beside):
            self._folder = tempfile.mkdtemp()
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            write(beside, Path(self._folder))
        self.module = sys.modules["played_script"] = ModuleType("played_script")  # dataclasses look their module up
        self.module.__file__ = str(script.resolve())
        try:
            with self:
                exec(compile(sources[script.name], script, "exec"), vars(self.module))
        except (ImportError, SyntaxError) as error:
            raise UsageError(f"{script} cannot be run ({error}); mend that, or name another --script") from None

    def __enter__(self) -> None:
        sys.path.insert(0, self._folder)
        self._swap()
        self._other_games = dict(gym.registry)
        gym.registry.update(self._games)

    def __exit__(self, *error: object) -> None:
        sys.path.remove(self._folder)
        self._swap()
        self._games |= {name: game for name, game in gym.registry.items() if game is not self._other_games.get(name)}
        gym.registry.update(self._other_games)

    def _swap(self) -> None:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(self._set_aside)
        self._set_aside = taken
