"""Keeps a sweep to one version of its script, however that is edited in the meantime."""

import importlib.machinery
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import _layout, _provenance, _sources, _sweeps
from cleanrl_utils.system import files


@dataclass(frozen=True)
class Code:
    script: Path  # the user's file
    copy: Path  # the version that the sweep runs
    start: int  # the command's words that name the script are [start:end]
    end: int

    def is_edited(self) -> bool:
        try:
            return _sources.collect(self.script) != _sources.collect(self.copy)
        except OSError:
            return True

    def with_copy(self, command: Sequence[str]) -> list[str]:
        return [*(command[: self.start] or ["python"]), str(self.copy), *command[self.end :]]


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(word).name))


def is_torchrun(word: str) -> bool:
    return Path(word).name in ("torchrun", "torch.distributed.run")


def find(command: Sequence[str]) -> Code | None:
    """The Python file that `command` runs, if that can be told."""

    def module(name: str, start: int, end: int) -> Code | None:
        if not name.isidentifier():  # a module of a package cannot run from a copy
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [str(Path.cwd())]) or importlib.util.find_spec(name)
        is_file = spec and spec.origin and Path(spec.origin).name == f"{name}.py"
        return Code(path := Path(str(spec and spec.origin)).resolve(), path, start, end) if is_file else None

    for installed in metadata.entry_points(group="console_scripts", name=Path(command[0]).name):
        if installed.dist and installed.dist.name == "onefile-rl":
            return module(installed.module, 0, 1)
    has_launcher = False
    for i, word in enumerate(command):
        if has_launcher and command[i - 1] == "-m" and not is_torchrun(word):
            return module(word, i - 1, i + 1)
        if word.endswith(".py") and (has_launcher or i == 0 or command[i - 1] == "run"):
            if Path(word).is_file():
                return Code(path := Path(word).resolve(), path, i, i + 1)
            require(not is_python(command[0]) and not is_torchrun(command[0]), f"--command: there is no file {word}")
            return None  # it may be inside a container
        has_launcher = has_launcher or is_python(word) or is_torchrun(word)
    return None


def earlier_version(code: Code, out: Path) -> Path | None:
    """The version that the runs in `out` are trained with, if the script has changed since."""
    manifest = _sweeps.read_manifest(out)
    copies = (out / name / code.script.name for name in manifest["runs"] if (out / name / _layout.CONFIG).exists())
    trained = next(filter(Path.is_file, copies), None)
    if trained is None:
        return None
    kept = out / manifest["code"].get(code.script.name, "")  # earlier releases kept none, beside their runs' own
    kept = kept if kept.is_file() else trained
    digests = {_provenance.code_digest(_sources.collect(path)) for path in (kept, code.script)}
    return kept.resolve() if len(digests) > 1 else None


def choose(code: Code, out: Path, choice: str | None) -> Code:
    earlier = earlier_version(code, out)
    if earlier and not choice:
        raise UsageError(
            f"{code.script.name}, or a module that it imports, has changed since the runs in {out} began with "
            f"{earlier}.\nAdd --code kept to go on with that version, or --code new to mix in the edited one; "
            "or choose another --out."
        )
    return replace(code, copy=earlier) if earlier and choice == "kept" else code


def keep(code: Code, out: Path) -> Code:
    """Copy the chosen version into the sweep's folder. No version replaces another, which queued jobs may need."""
    sources = _sources.collect(code.copy)
    folder = (out / _sweeps.LOGS / "code" / _provenance.code_digest(sources)).resolve()
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(folder / name) as file:
            file.write(source)
    return replace(code, copy=folder / code.script.name)
