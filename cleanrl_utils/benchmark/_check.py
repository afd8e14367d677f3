"""Has a script check the flags of every run of a sweep, before any starts.

That takes one process of the script's own Python, in which `cli.main` parses and checks, and does not train.
"""

import ast
import dataclasses
import functools
import json
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cleanrl_utils import checks, cli, config
from cleanrl_utils.benchmark import _command
from cleanrl_utils.benchmark.jobs import Job
from cleanrl_utils.errors import UsageError, require
from cleanrl_utils.storage import layout, models, run_folder
from cleanrl_utils.system import console

_CHILD = "from cleanrl_utils.benchmark._check import _in_child; _in_child()"


def can_check(code: _command.Code) -> bool:
    try:
        nodes = ast.walk(ast.parse(code.copy.read_bytes()))
    except (SyntaxError, ValueError):
        return True  # its own Python will name the fault, if it is one
    return any(isinstance(node, ast.Call) and ast.unparse(node.func) == "cli.main" for node in nodes)


def require_runnable(jobs: Sequence[Job], code: _command.Code, ranks: int, is_here: bool) -> float:
    """`is_here` says whether the runs will have this machine's memory and GPUs. Returns the largest one's bytes."""
    launcher = jobs[0].command[: code.start]
    python = next((launcher[: i + 1] for i, word in enumerate(launcher) if _command.is_python(word)), [sys.executable])
    variables = dict(RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks)) if ranks > 1 else {}
    runs = [{"name": job.name, "words": job.command[code.end :]} for job in jobs]
    with tempfile.TemporaryFile("w+") as request:
        json.dump({"path": [str(code.copy), str(code.script)], "runs": runs, "is_here": is_here}, request)
        request.seek(0)
        result = subprocess.run(
            [*python, "-c", _CHILD],
            stdin=request,
            capture_output=True,
            text=True,
            errors="replace",
            env=jobs[0]._environment(variables),
        )
    if result.returncode:
        _, found, message = result.stderr.strip().rpartition("\0")
        if found:
            advice = "" if is_here else "\nIf only this node lacks something, pass --no-check."
            raise UsageError(f"no run was started. {message}{advice}")
        ending = "\n".join(message.splitlines()[-6:])
        raise UsageError(
            f"no run was started, since {code.script.name} fails here; --no-check skips this trial.\n{ending}"
        )
    found = json.loads(result.stdout.partition("\0")[2].partition("\n")[0] or "[[], []]")
    for warning in found[1]:
        print(warning, file=sys.stderr)
    return max(found[0], default=0)


def _in_child() -> None:
    request = json.load(sys.stdin)
    copy, script = map(Path, request["path"])
    fits_here, sizes = checks.fits_in_memory, list[float]()

    def check_all(args_class: type, train: Callable[..., object]) -> None:
        names = getattr(train, "__globals__", {})
        notes: set[str] = set()

        def begin(args: Any) -> None:
            """As `train` does."""
            if "check" in names:
                names["check"](args)
            if request["is_here"] and "Accelerator" in names:
                notes.update(names["Accelerator"](args).notes)

        try:
            _check_runs(request["runs"], args_class, begin, copy)
        except UsageError as error:
            sys.exit(f"\0{error}")  # the mark tells it from whatever else the script has printed
        print("\0" + json.dumps([sizes, [note for note in notes if note.startswith("warning:")]]))
        sys.exit(0)

    def fits_in_memory(needs: dict[str, float]) -> float:
        sizes.append(fits_here(needs) if request["is_here"] else 0)
        return sizes[-1]

    cli.main = check_all  # type: ignore[assignment]
    checks.fits_in_memory = fits_in_memory
    sys.path[0] = str(copy.parent)
    sys.path.insert(1, str(script.parent))
    sys.argv[1:] = ["--help"]  # so that no other way through the script trains
    sys.dont_write_bytecode = True
    runpy.run_path(str(copy), run_name="__main__")


def _check_runs(runs: list[dict[str, Any]], args_class: type, begin: Callable[[Any], None], script: Path) -> None:
    """Parsing is slow, so it is done once for each command and each game. The sweep's flags are the last six words."""
    parsed: dict[tuple[str, ...], Any] = {}
    owners: dict[str, str] = {}
    checked, games = set(), set()
    for run in runs:
        *words, _, env_id, _, seed, _, run_dir = run["words"]
        try:
            if tuple(words) not in parsed or env_id not in games:
                parsed[tuple(words)] = cli.parse(args_class, list(run["words"]))
            args = dataclasses.replace(parsed[tuple(words)], env_id=env_id, seed=int(seed), run_dir=run_dir)
            if (*words, env_id) not in checked:
                begin(args)
            checked.add((*words, env_id))
            games.add(env_id)
            _require_fit_folder(args, script)
            twin = owners.setdefault(repr(dataclasses.replace(args, run_dir=None)), run["name"])
            require(twin == run["name"], f"it has the same flags as {twin}; drop a value from --grid")
        except UsageError as error:
            raise UsageError(f"{run['name']}: {error}") from None


def _require_fit_folder(args: Any, script: Path) -> None:
    folder, model = Path(args.run_dir), getattr(args, "load_model", None)
    if (folder / layout.CONFIG).exists():
        try:
            saved = layout.read_config(folder)
        except UsageError:  # one damaged run fails by itself, and does not hold up the rest
            return
        config.require_same_experiment(folder, saved, args, saved["algorithm"])
        run_folder.require_same_script(folder, saved, script)
    elif model:
        path = console.path(model)
        require(path.exists(), f"--load-model: there is no {model}")
        require(
            not path.is_dir() or (path / layout.SUMMARY).exists(),
            f"--load-model: {model} is not a finished run; wait for it, name a snapshot, or pass --no-check",
        )
        if not getattr(args, "transfer", False):
            weights = _read_model(path)
            models.require_made_for(weights, str(weights.algorithm), args.env_id)


_read_model = functools.lru_cache(1)(models.read)
