"""What a sweep's command means: its variants, and the one version of its script that all of them run."""

import hashlib
import importlib.machinery
import importlib.util
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

from cleanrl_utils.config import flag
from cleanrl_utils.errors import require
from cleanrl_utils.storage import layout, script_code, sweeps
from cleanrl_utils.system import files

Variant = tuple[tuple[str, str], ...]  # each flag, spelled as in `Args`, and its value
_SWEEP_S_OWN = {"env_id", "gym_id", "seed", "run_dir", "resume"}
_PLACEHOLDER = re.compile(r"\{(seed|env_id)\}")


def axes(grid: Sequence[str], command: Sequence[str]) -> dict[str, list[str]]:
    """The values of each flag in `grid`. Neither it nor `command` may set what is set elsewhere."""
    given = {}
    for word, following in itertools.pairwise([*command, ""]):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            given[name.replace("-", "_")] = value if equals else following
    clashes = ", ".join(flag(name) for name in sorted(_SWEEP_S_OWN & given.keys()) if given[name] != f"{{{name}}}")
    require(not clashes, f"--command must not set {clashes}; the sweep chooses each run's game, seed and folder")

    found: dict[str, list[str]] = {}
    for word in grid:
        name, _, listed = word.partition("=")
        name, values = name.replace("-", "_"), [value.strip() for value in listed.split(",")]
        require(
            name.isidentifier() and all(values),
            f"--grid takes FLAG=VALUE,VALUE with no spaces, such as learning-rate=1e-4,3e-4, not {word!r}",
        )
        require(name not in _SWEEP_S_OWN, f"--grid cannot vary {flag(name)}; use --env-ids, --num-seeds and --out")
        require(name not in found, f"--grid has {flag(name)} twice; list its values once, with commas")
        require(not {name, f"no_{name}"} & given.keys(), f"--grid and --command both set {flag(name)}; drop one")
        require(len(set(values)) == len(values), f"--grid {word} has a value twice")
        found[name] = values
    return found


def size(values: dict[str, list[str]]) -> int:
    return math.prod(map(len, values.values()))


def variants(values: dict[str, list[str]]) -> list[Variant]:
    """Every combination. Its flags are sorted, so that a sweep continues in whatever order they are typed."""
    return [tuple(sorted(zip(values, chosen, strict=True))) for chosen in itertools.product(*values.values())]


def words(variant: Variant) -> tuple[str, ...]:
    pairs = ([f"{flag(name)}={value}"] if value.startswith("-") else [flag(name), value] for name, value in variant)
    return tuple(itertools.chain.from_iterable(pairs))


def folder(variant: Variant) -> str:
    """A variant that cannot be spelled out in a folder's name is told apart by a digest."""
    name = ",".join(f"{name.replace('_', '-')}={value}" for name, value in variant)
    safe = re.sub(r"[^\w.+=,-]", "-", name, flags=re.ASCII)[:100]
    return name if safe == name else f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def filled(word: str, env_id: str, seed: int) -> str:
    """Before `__seed`, the id is spelled as in another sweep's folder, which has no slash."""

    def value(match: re.Match[str]) -> str:
        is_folder = word.startswith("__seed", match.end())
        return str(seed) if match[1] == "seed" else files.safe_name(env_id) if is_folder else env_id

    return _PLACEHOLDER.sub(value, word)


@dataclass(frozen=True)
class Code:
    script: Path  # the user's file
    copy: Path  # the version that the sweep runs
    start: int  # the command's words that name the script are [start:end]
    end: int

    def is_edited(self, env_id: str) -> bool:
        try:
            return script_code.collect(self.script, env_id, Path()) != script_code.collect(self.copy, env_id)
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


def _frozen(code: Code, out: Path) -> script_code.Sources:
    """The script and the environments' modules that the runs in `out` train with; none before the first run."""
    manifest = sweeps.read_manifest(out)
    kept = out / manifest["code"].get(code.script.name, "")
    first_copies: dict[str, Path] = {}
    for name, run in manifest["runs"].items():
        if (out / name / layout.CONFIG).exists() and (out / name / code.script.name).is_file():
            first_copies.setdefault(run["env_id"], out / name / code.script.name)
    frozen: script_code.Sources = {}
    for env_id, copy in first_copies.items():  # an earlier release's sweep kept less than its runs did
        frozen = (
            script_code.collect(copy, env_id) | frozen | (script_code.collect(kept, env_id) if kept.is_file() else {})
        )
    return frozen


def choose(code: Code, env_ids: Iterable[str], out: Path, choice: str | None) -> script_code.Sources:
    """The code that the runs which are left will train with."""
    present: script_code.Sources = {}
    for env_id in env_ids:
        present |= script_code.collect(code.script, env_id, Path())
    frozen = _frozen(code, out)
    edited = [
        name
        for name in present
        if script_code.digest(present[name]) != script_code.digest(frozen.get(name, present[name]))
    ]
    require(
        choice or not edited,
        f"{', '.join(edited)} changed after the runs in {out} began. To train the new version, choose another --out.\n"
        "Or finish this sweep: --code kept goes on with its own version, and --code new with the edited one. "
        "Finished runs are not trained again.",
    )
    return present | frozen if choice == "kept" else frozen | present


def keep(code: Code, sources: script_code.Sources, folder: Path) -> Code:
    """Copy them into `folder`. No version replaces another, which queued jobs may need."""
    folder = (folder / script_code.digest(*(sources[name] for name in sorted(sources)))).resolve()
    script_code.write(sources, folder)
    return replace(code, copy=folder / code.script.name)
