"""A script's own code: the file, and the modules beside it that it imports."""

import ast
import contextlib
import importlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from cleanrl_utils.errors import UsageError
from cleanrl_utils.storage import trust

Sources = dict[str, bytes]  # by path from the script's folder, the script first


def collect(script: Path) -> Sources:
    """Found by reading the imports, those inside functions too. Nothing is run."""
    root, sources = script.parent, {script.name: script.read_bytes()}
    waiting = [] if any(root.glob("*.dist-info")) else [Path(script.name)]  # an installed script lies among libraries
    for importer in waiting:
        for module in _imports(sources[importer.as_posix()], importer.parent.parts):
            for path in (Path(*module, "__init__.py"), Path(*module).with_suffix(".py")):
                if module[0] != "cleanrl_utils" and path.as_posix() not in sources and (root / path).is_file():
                    sources[path.as_posix()] = (root / path).read_bytes()
                    waiting.append(path)
    return sources


def _imports(source: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Each name that may be a module, and each of its parents."""
    with contextlib.suppress(SyntaxError, ValueError):  # running the file will say so
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base: tuple[str, ...] = ()
                if isinstance(node, ast.ImportFrom):
                    base = package[: len(package) + 1 - node.level] if node.level else ()
                    base += tuple(node.module.split(".")) if node.module else ()
                for alias in node.names:
                    name = (*base, *alias.name.split("."))
                    yield from (name[:end] for end in range(1, len(name) + 1))


def _signed(sources: Sources) -> list[bytes]:
    """A module is trusted under its own name only, so that it cannot stand in for a library."""
    (_, script), *modules = sources.items()
    return [script, *(name.encode() + b"\0" + source for name, source in modules)]


def remember(sources: Sources) -> None:
    for source in _signed(sources):
        trust.remember(source)


def are_known(sources: Sources) -> bool:
    return all(map(trust.is_known, _signed(sources)))


@contextlib.contextmanager
def imported(script: Path, sources: Sources) -> Iterator[ModuleType]:
    """Run the script as a module. Of the files beside it, it can import `sources` and no other."""
    local = {Path(name).parts[0].removesuffix(".py") for name in list(sources)[1:]}

    def take_local_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in local}

    with tempfile.TemporaryDirectory() as folder:
        for name, source in list(sources.items())[1:]:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source)
        namesakes = take_local_modules()
        sys.path.insert(0, folder)
        importlib.invalidate_caches()
        try:
            module = sys.modules["played_script"] = ModuleType("played_script")  # dataclasses look their module up
            module.__file__ = str(script.resolve())
            try:
                exec(compile(sources[script.name], script, "exec"), vars(module))
            except (ImportError, SyntaxError) as error:
                raise UsageError(f"{script} cannot be run ({error}); mend that, or name another --script") from None
            yield module
        finally:
            sys.path.remove(folder)
            take_local_modules()
            sys.modules.update(namesakes)
