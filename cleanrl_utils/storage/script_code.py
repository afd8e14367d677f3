"""A script's own code: the file and the modules beside it that it imports, and hashes that tell versions apart.

When a file is edited between two starts of a run, the run folder keeps its former version as `name.before-step-N.py`.
Nothing here runs the code.
"""

import ast
import contextlib
import functools
import hashlib
import math
import re
import sys
from collections import defaultdict
from os.path import isfile
from pathlib import Path

from cleanrl_utils.storage import migrations
from cleanrl_utils.system import files, machine
from cleanrl_utils.system.console import say

Sources = dict[str, bytes]  # by path from the script's folder, the script first


def collect(script: Path, env_id: str = "", *folders: Path, step: float | None = None) -> Sources:
    """The script and all that it imports from its own folder, inside functions too.

    The module of an id such as `my_env:MyEnv-v0` counts as imported, and may also be in one of `folders`.
    In a run folder, `step` asks for the versions that trained that step.
    """
    sources = {script.name: _read(script, script.stem, step)}
    waiting = [(script.parent, _imports(sources[script.name]))]
    waiting += [(root, _imports(_import_of(env_id))) for root in (script.parent, *folders)]
    for root, modules in waiting:  # breadth first: stored hashes depend on this order
        if any(root.glob("*.dist-info")):  # beside an installed script there are only libraries
            continue
        for parts in modules:
            for name in ("/".join(parts) + "/__init__.py", "/".join(parts) + ".py"):
                if name not in sources and (root / name).is_file():
                    sources[name] = _read(root / name, ".".join(parts), step)
                    waiting.append((root, _imports(sources[name], Path(name).parent.parts)))
    return sources


def _read(path: Path, module: str, step: float | None) -> bytes:
    if step:
        path = next((version for until, version in _earlier_versions(path) if step <= until), path)
    # A process that trains again after an edit, as a notebook does, still runs the module that it first imported.
    source, spec = path.read_bytes(), getattr(sys.modules.get(module), "__spec__", None)
    if spec and spec.origin == str(path.absolute()) and vars(spec).setdefault("first_source", source) != source:
        say(f"warning: {path} has been edited since it was imported, so the former version counts; restart Python.")
        return spec.first_source
    return source


def _import_of(env_id: str) -> bytes:
    """The statement that Gymnasium runs for an id such as `my_env:MyEnv-v0`."""
    return f"import {env_id.partition(':')[0]}".encode() if ":" in env_id else b""


@functools.lru_cache(64)  # most runs of a study hold the same files
def _imports(source: bytes, package: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
    """Each name that may be a module, and each of its parents. An entry point, as in "my_env:MyEnv", names one."""
    names = []
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = ".".join(package[: len(package) + 1 - node.level]) if node.level else ""
            names += [f"{parent}.{node.module or ''}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant):
            names += re.findall(r"^([\w.]+):\w+\Z", str(node.value))
    modules = [tuple(re.findall(r"\w+", name)) for name in names]
    return [parts[: end + 1] for parts in modules for end in range(len(parts)) if parts[0] != "cleanrl_utils"]


def elsewhere(sources: Sources, env_id: str) -> dict[str, str]:
    """Hashes of the loaded modules that are neither among `sources` nor installed, as those on `PYTHONPATH` are."""
    known = top_level_names(sources) | sys.stdlib_module_names
    environment = {parts[0] for parts in _imports(_import_of(env_id))} - known
    script = {parts[0] for source in sources.values() for parts in _imports(source)} - known - environment
    hashes = {}
    for kind, packages in {"script": script, "environment": environment}.items():
        names = sorted(name for name in sys.modules if name.partition(".")[0] in packages)
        paths = [vars(sys.modules[name]).get("__file__") or "" for name in names]
        own = [Path(path) for path in paths if path.endswith(".py") and "-packages" not in path and isfile(path)]
        if own:
            hashes[kind] = digest(*map(Path.read_bytes, own))
    return hashes


def top_level_names(sources: Sources) -> set[str]:
    """The modules and packages that these files make up."""
    return {name.partition("/")[0].removesuffix(".py") for name in sources}


def write(sources: Sources, folder: Path) -> None:
    for name, source in sources.items():
        files.write(folder / name, source)


def trust(sources: Sources) -> None:
    """Record that this account has trained with these files. Only such code is run without `--script`."""
    with contextlib.suppress(OSError, RuntimeError):  # a cluster node may have no home to write to
        for marker in _trust_markers(sources):
            files.write(marker, b"")


def is_trusted(sources: Sources) -> bool:
    return all(map(Path.exists, _trust_markers(sources)))


def _trust_markers(sources: Sources) -> list[Path]:
    """They are outside the run folder, since a folder that was downloaded can hold any file.

    A module is trusted under its own name only, so that it cannot replace a library.
    """
    signed = [name.encode() + b"\0" + source if i else source for i, (name, source) in enumerate(sources.items())]
    return [machine.state_folder() / "scripts" / hashlib.sha256(content).hexdigest() for content in signed]


def _earlier_versions(path: Path) -> list[tuple[int, Path]]:
    """The former versions of a file, oldest first, each after the last step that it trained."""
    pattern, found = re.escape(path.stem) + r"\.before-step-(\d+)(?:-(\d+))?\.py", []
    for other in path.parent.iterdir():
        if match := re.fullmatch(pattern, other.name):
            found.append((int(match[1]), int(match[2] or 1), other))
    return [(step, other) for step, _, other in sorted(found)]


def stages(script: Path, env_id: str) -> list[float]:
    """The last step of each stretch that a run trained with one version of its code."""
    edits = {step for name in collect(script, env_id) for step, _ in _earlier_versions(script.parent / name)}
    return [*sorted(edits - {0}), math.inf]


def every_version(script: Path, env_id: str) -> list[str]:
    """The names of all the source files that a run folder keeps."""
    names = {name for step in stages(script, env_id) for name in collect(script, env_id, step=step)}
    earlier = [path for name in names for _, path in _earlier_versions(script.parent / name)]
    return [*names, *(path.relative_to(script.parent).as_posix() for path in earlier)]


# Runs and models store the hashes below, so the text that is hashed must never change.


@functools.lru_cache(64)
def digest(*sources: bytes) -> str:
    """A hash that is the same for two versions that differ only in comments, docstrings or layout."""
    return _hash("\0".join(_dump(_parse(source)) for source in sources))[:8]


@functools.lru_cache(64)
def player(script: bytes) -> str | None:
    """A hash of the code that plays a model: the contract's three functions, and all that they name in the script.

    An edit to `Args`, the loss or the training loop leaves it as it is. None if the script has no such code.
    """
    definitions: dict[str, list[ast.AST]] = defaultdict(list)
    for node in _parse(script).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            definitions[node.name].append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                origin = ast.Constant(f"{getattr(node, 'module', '')} {alias.name}")
                definitions[alias.asname or alias.name.partition(".")[0]].append(origin)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for name in _names(node.targets if isinstance(node, ast.Assign) else [node.target]):
                definitions[name].append(node)

    used = {"make_network", "make_envs", "make_policy"} if "make_network" in definitions else {*migrations.FIRST_NAMES}
    while True:
        nodes = [node for name in sorted(used) for node in definitions[name]]
        more = _names(nodes) - used - {"Args"}
        if not more:
            return _hash(_dump(nodes))[:16] if nodes else None
        used |= more


def _names(nodes: list) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


@functools.lru_cache(64)
def _parse(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # running the file will say so
        return ast.Module([ast.Constant(source)], [])  # type: ignore[list-item]


def _dump(node: object) -> str:
    """As `ast.dump`, but without docstrings, or the empty fields that differ between versions of Python."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.AST):
        fields = [f"{name}={_dump(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({' '.join(fields)})"
    return "".join(map(_dump, node)) if isinstance(node, list) else ascii(node)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
