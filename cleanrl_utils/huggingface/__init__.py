"""Share a finished run on the Hugging Face Hub.

python -m cleanrl_utils.huggingface RUN_DIR
"""

import hashlib
import re
import sys
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, snapshot_download
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id

from cleanrl_utils import config
from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.huggingface import model_card
from cleanrl_utils.storage import _layout, _sources, models
from cleanrl_utils.system import _console
from cleanrl_utils.system._console import first_line

T = TypeVar("T")
RETRY_SECONDS = (1, 3, 9, 27)
HUB_ERRORS = (httpx.HTTPError, OSError, ValueError)


def _is_passing(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_network = isinstance(
        error, httpx.TransportError | ConnectionError | TimeoutError
    )  # Xet raises the built-in ones
    return status in (408, 429, 500, 502, 503, 504) or (is_network and not isinstance(error, OfflineModeIsEnabled))


def _retrying(request: Callable[[], T], waits: Sequence[float] | None = None) -> T:
    for wait in RETRY_SECONDS if waits is None else waits:
        try:
            return request()
        except HUB_ERRORS as error:
            if not _is_passing(error):
                raise
            print(f"The Hub did not answer ({first_line(error)}); trying again in {wait} s.", file=sys.stderr)
            time.sleep(wait)
    return request()


def _require_valid(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise UsageError(f"{repo_id!r} is not a Hub repository id; give one such as user/name") from None


def default_repo_id(entity: str, env_id: str, exp_name: str, seed: int) -> str:
    """The slash in ALE/Pong-v5, and whatever else the Hub refuses in a name, becomes a dash.

    An experiment whose name does not come through whole also gets a digest of it, so that no two share a repository.
    """
    return _repo_ids(entity, env_id, exp_name, seed)[0]


def _repo_ids(entity: str, env_id: str, exp_name: str, seed: int) -> list[str]:
    """The default id and, if it has a digest, the one without, under which earlier releases uploaded."""
    stem = re.sub(r"\.{2,}|[^A-Za-z0-9_.]+", "-", f"{env_id}-{exp_name}")
    names = [f"{stem[:80]}-seed{seed}"]
    if len(stem) > 80 or not re.fullmatch(r"[A-Za-z0-9_.]+(-[A-Za-z0-9_.]+)*", exp_name) or ".." in exp_name:
        names.insert(0, f"{stem[:70]}-{hashlib.sha256(exp_name.encode(errors='replace')).hexdigest()[:8]}-seed{seed}")
    owner = f"{entity}/" if entity else ""
    return [owner + re.sub("-+", "-", name).lstrip("-.") for name in names]


def check_access(entity: str) -> None:
    """Refuse now what would fail after hours of training."""
    require(get_token(), "uploading (--upload-model) needs a Hub token; run `hf auth login`, or set HF_TOKEN")
    try:
        user = _retrying(HfApi().whoami, RETRY_SECONDS[:2])
    except HUB_ERRORS as error:
        raise UsageError(
            f"--upload-model: the Hub did not accept the token ({first_line(error)}).\nRun `hf auth login`. Without a "
            "network, use --save-model and upload later with `python -m cleanrl_utils.huggingface RUN_DIR`."
        ) from None
    role = user.get("auth", {}).get("accessToken", {}).get("role")
    require(role != "read", "--upload-model: the Hub token is read-only; run `hf auth login` with a write token")
    names = [user["name"], *(org["name"] for org in user.get("orgs", []))]
    require(
        not entity or entity.lower() in map(str.lower, names),
        f"--hf-entity {entity}: this token can write to {', '.join(names)} only",
    )


def push_to_hub(
    args: Any,
    episodic_returns: Sequence[float],
    repo_id: str,
    algo_name: str,
    folder_path: str | Path,
    video_folder_path: str | Path = "",
    revision: str = "main",
    create_pr: bool = False,
    private: bool = False,
) -> str:
    """Upload a run's model, card, video, configuration, curves and script in one commit. Return the URL."""
    folder, flags = Path(folder_path), config.plain_flags(args)
    _require_valid(repo_id)
    require(len(episodic_returns), "there are no evaluation returns to put on the card")
    model = models.read(models.path_in(folder, args.exp_name))
    saved = _layout.read_config(folder) if (folder / _layout.CONFIG).exists() else {}
    script = _layout.script_copy(folder, saved) if saved else Path(sys.argv[0])
    sources = _sources.collect(script, args.env_id) if script.suffix == ".py" and script.is_file() else {}
    recorded = _layout.newest_video(Path(video_folder_path)) if video_folder_path else None
    paths = {path.name: path for path in (model.path, folder / _layout.CONFIG, *_layout.event_files(folder))}
    if recorded or "written" not in saved or _layout.REPLAY in saved["written"]["outputs"]:  # not the user's own
        paths[_layout.REPLAY] = recorded or folder / _layout.REPLAY
    uploads: dict[str, Any] = {name: path for name, path in paths.items() if path.is_file()} | sources

    api = HfApi()
    repo = _retrying(lambda: api.create_repo(repo_id, private=private, exist_ok=True))
    if revision != "main" and not create_pr:
        _retrying(lambda: api.create_branch(repo.repo_id, branch=revision, exist_ok=True))
    returns, (script_name, *modules) = [float(score) for score in episodic_returns], sources or [""]
    player = _sources.player(sources.get(script_name, b""))
    edited = player is not None and not models._is_stock(player)
    has_video = _layout.REPLAY in uploads
    card = model_card.write(flags, returns, repo.repo_id, algo_name, script_name, has_video, modules, edited)
    uploads["README.md"] = card.encode()

    def commit() -> None:
        replaced = (_layout.EVENTS, _layout.REPLAY, f"*{models.SUFFIX}")  # they would describe an earlier upload
        present = set(api.list_repo_files(repo.repo_id, revision=revision)) - uploads.keys()
        stale = [CommitOperationDelete(name) for name in present if any(fnmatch(name, kind) for kind in replaced)]
        operations: list[Any] = [*stale, *(CommitOperationAdd(name, content) for name, content in uploads.items())]
        message = f"Upload {algo_name} on {args.env_id}"
        api.create_commit(repo.repo_id, operations, commit_message=message, revision=revision, create_pr=create_pr)

    _retrying(commit)
    return str(repo)


def upload_run(folder: Path, entity: str | None = None, repo_id: str | None = None, private: bool = False) -> str:
    """Upload a finished run from what its folder holds. A failure names the command that tries again."""
    saved, summary = _layout.read_config(folder), _layout.read_summary(folder)
    args = SimpleNamespace(**saved["args"])
    require(summary, f"{folder} has not finished; continue it with --resume")
    evaluation = (summary or {}).get("evaluation")
    require(
        evaluation is not None and models.path_in(folder, args.exp_name).exists(),
        f"{folder} has no evaluated model; run its script with --resume and --save-model first",
    )
    assert evaluation
    again = {"hf_entity": entity, "hf_repository": repo_id, "private": private or None}
    repo_id = repo_id or default_repo_id(entity or args.hf_entity, args.env_id, args.exp_name, args.seed)
    try:
        return push_to_hub(args, evaluation["returns"], repo_id, saved["algorithm"].upper(), folder, private=private)
    except UsageError:
        raise
    except HUB_ERRORS as error:
        retry = config.command_line(["python", "-m", "cleanrl_utils.huggingface", str(folder)], again)
        raise RunError(
            f"the upload failed ({first_line(error)}), and the run is whole. Try again with\n{retry}"
        ) from None


def download(repo_id: str, exp_name: str | None) -> tuple[Path, Path | None]:
    """Fetch a repository's model file and its `config.json`, if it has one. No code is downloaded.

    Where the Hub cannot be reached, the files of the last download serve.
    """
    _require_valid(repo_id)
    wanted = [f"*{models.SUFFIX}", _layout.CONFIG]
    try:
        folder = Path(_retrying(lambda: snapshot_download(repo_id, allow_patterns=wanted), RETRY_SECONDS[:2]))
    except HUB_ERRORS as error:
        remedy = "check the name, `hf auth login`, and that HF_HUB_OFFLINE is unset"
        raise UsageError(f"cannot download {repo_id} ({first_line(error)}); {remedy}") from None
    found = list(folder.rglob(wanted[0]))
    found = [path for path in found if path.stem == exp_name] or found
    require(len(found) == 1, f"{repo_id} holds {len(found)} {models.SUFFIX} files; --exp-name must pick one")
    return found[0], folder / _layout.CONFIG if (folder / _layout.CONFIG).exists() else None


def main(argv: Sequence[str] | None = None) -> None:
    parser = _console.Parser(prog="python -m cleanrl_utils.huggingface", description=__doc__.splitlines()[0])
    parser.add_argument("run_dir", type=_console.path, help="a finished run that saved its model")
    parser.add_argument("--hf-entity", help="the user or organisation (default: the run's, else the one logged in)")
    parser.add_argument("--hf-repository", help="the whole repository id, in place of the default name")
    parser.add_argument("--private", action="store_true", help="create the repository as a private one")
    args = parser.parse(argv)
    _layout.read_config(args.run_dir)
    check_access(args.hf_entity or "")
    print(f"Uploaded: {upload_run(args.run_dir, args.hf_entity, args.hf_repository, args.private)}")
