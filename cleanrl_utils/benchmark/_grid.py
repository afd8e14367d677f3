"""`--grid`: the variants of a sweep."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence

from cleanrl_utils.config import flag
from cleanrl_utils.errors import require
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
