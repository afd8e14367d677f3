"""Which code trained a run, from the copy in its folder. Nothing is run."""

import ast
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cleanrl_utils.storage import _provenance, _sources

_LIBRARIES = ("onefile-rl", "envpool", "ale-py")  # a release of these may change the games


class Version(NamedTuple):
    script: str = ""
    digest: str | None = None  # None if the folder has no copy
    defaults: Mapping[str, Any] = {}
    edits: tuple[str, ...] = ()  # the files that trained an earlier part of the run, and differ in their code
    libraries: tuple[str, ...] = ()


class Reader:
    """Most runs of a study hold the same files, which are parsed once."""

    def __init__(self) -> None:
        self._known: dict[object, Version] = {}

    def read(self, folder: Path, saved: dict[str, Any]) -> Version:
        script = folder / Path(saved["script"]).name
        files = (path for path in folder.rglob("*.py") if path.is_file())
        key = script.name, frozenset((path.relative_to(folder), path.read_bytes()) for path in files)
        if key not in self._known:
            self._known[key] = _parsed(script) if script.is_file() else Version(script.name)
        version, versions = self._known[key], saved.get("versions", {})
        return version._replace(
            defaults=saved.get("defaults") or version.defaults,
            libraries=tuple(f"{name} {versions[name]}" for name in _LIBRARIES if name in versions),
        )


def _parsed(script: Path) -> Version:
    sources, edits = _sources.collect(script), []
    for name, source in sources.items():
        path = script.parent / name
        for earlier in sorted(path.parent.glob("*.before-step-*.py")):
            has_trained = re.fullmatch(rf"{re.escape(path.stem)}\.before-step-[1-9][-\d]*\.py", earlier.name)
            digests = {_provenance.code_digest({name: content}) for content in (source, earlier.read_bytes())}
            edits += [earlier.name] if has_trained and len(digests) > 1 else []
    return Version(script.name, _provenance.code_digest(sources), _defaults(sources[script.name]), tuple(edits))


def _defaults(source: bytes) -> dict[str, Any]:
    """Those of `Args` that are plain values, for a run whose `config.json` does not list them."""
    defaults = {}
    with contextlib.suppress(SyntaxError, ValueError):
        classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef) and node.name == "Args"]
        for node in classes[0].body if classes else ():
            if isinstance(node, ast.AnnAssign) and node.value:
                with contextlib.suppress(ValueError, TypeError):
                    value = ast.literal_eval(node.value)
                    defaults[ast.unparse(node.target)] = list(value) if isinstance(value, tuple) else value
    return defaults
