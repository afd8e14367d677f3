"""Share a finished run on the Hugging Face Hub.

python -m cleanrl_utils.huggingface RUN_DIR
"""

import functools
import hashlib
import re
import sys
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token, snapshot_download
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import httpx, validate_repo_id

from cleanrl_utils import config
from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.huggingface import _contents, model_card
from cleanrl_utils.storage import layout, models, script_code
from cleanrl_utils.system import console, files
from cleanrl_utils.system.console import first_line

T = TypeVar("T")
RETRY_SECONDS = (1, 3, 9, 27)
HUB_ERRORS = (httpx.HTTPError, OSError, ValueError)


class _Taken(Exception):
    """The repository holds another run."""


def _is_passing(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None)
    is_network = isinstance(
        error, httpx.TransportError | ConnectionError | TimeoutError
    )  # Xet raises the built-in ones
    return status in (408, 412, 429, 500, 502, 503, 504) or (is_network and not isinstance(error, OfflineModeIsEnabled))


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


def check_access(entity: str) -> str:
    """Refuse now what would fail after hours of training. Returns the owner of the repository to be."""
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
    return entity or user["name"]


def _candidates(owner: str, args: Any, run_id: str) -> list[str]:
    """The default repository, and the run's own in case another run has that one."""
    return [
        default_repo_id(owner, args.env_id, name, args.seed) for name in (args.exp_name, f"{args.exp_name}-{run_id}")
    ]


class _Identity(NamedTuple):
    """A run may replace its own upload, if it has come at least as far."""

    run_id: str
    total_timesteps: int


def _look(repo_id: str, public: bool, ours: _Identity | None) -> tuple[Any, dict[str, Any]]:
    """What the Hub says of a repository that may be uploaded to, and its `config.json`. With `ours`, no other run's."""
    api, held = HfApi(), {}
    info = api.model_info(repo_id)
    names = [file.rfilename for file in info.siblings or ()]
    if layout.CONFIG in names:
        held = files.read_json(Path(str(api.hf_hub_download(repo_id, layout.CONFIG, revision=info.sha))))
    has_model = any(name.endswith(layout.SUFFIX) for name in names)
    if (
        ours
        and has_model
        and (held.get("wandb_id") != ours.run_id or held["args"]["total_timesteps"] > ours.total_timesteps)
    ):
        raise _Taken
    require(
        public or info.private,
        f"{repo_id} is public, so nothing is uploaded to it without --public. If the script lacks that flag, train "
        "with --save-model, and upload with: python -m cleanrl_utils.huggingface RUN --public",
    )
    return info, held


def announce(args: Any, run_id: str, sources: Sequence[str]) -> None:
    """Before training: refuse an upload that would be refused afterwards, and say what will go where."""
    public, ours = getattr(args, "public", False), _Identity(run_id, args.total_timesteps)
    for repo_id in _candidates(check_access(args.hf_entity), args, run_id):
        try:
            is_private = _retrying(functools.partial(_look, repo_id, public, ours), RETRY_SECONDS[:2])[0].private
        except _Taken:
            continue
        except RepositoryNotFoundError:
            is_private = not public
        except UsageError:
            raise
        except HUB_ERRORS as error:
            raise UsageError(f"--upload-model: the Hub did not describe {repo_id} ({first_line(error)})") from None
        place = f"the {'private' if is_private else 'public'} repository {repo_id}"
        console.say(f"After training, the model, flags, curves, any video and {', '.join(sources)} go to {place}.")
        return


def push_to_hub(
    args: Any,
    episodic_returns: Sequence[float],
    repo_id: str,
    algo_name: str,
    folder_path: str | Path,
    video_folder_path: str | Path = "",
    revision: str = "main",
    create_pr: bool = False,
    private: bool = True,
    public: bool = False,
) -> str:
    """Upload a run's model, card, video, configuration, curves and script in one commit. Return the URL.

    The parameters are CleanRL's. Only `public=True`, or its `private=False`, lets anyone else see the files.
    """
    upload = _Upload(args, episodic_returns, algo_name, Path(folder_path), video_folder_path)
    return upload.push(repo_id, public or not private, None, revision, create_pr)


class _Upload:
    def __init__(self, args: Any, returns: Sequence[float], algo_name: str, folder: Path, videos: str | Path) -> None:
        require(len(returns), "there are no evaluation returns to put on the card")
        self.returns = [float(score) for score in returns]
        model = models.read(models.path_in(folder, args.exp_name))
        saved = layout.read_config(folder) if (folder / layout.CONFIG).exists() else {}
        self.flags, self.algo_name = _contents.public_flags(config.plain_flags(args), saved), algo_name
        script = layout.script_copy(folder, saved) if saved else Path(sys.argv[0])
        self.sources = {}
        if script.suffix == ".py" and script.is_file():
            self.sources = models.sources_of(model, script) or script_code.collect(script, args.env_id)
        self.files: dict[str, Any] = {model.path.name: _contents.model_file(model, saved)} | self.sources
        self.files |= _contents.event_files(folder)
        if saved:
            self.files[layout.CONFIG] = _contents.config_file(saved, list(self.sources))
        replay = layout.newest_video(Path(videos)) if videos else None
        if not replay and ("written" not in saved or layout.REPLAY in saved["written"]["outputs"]):  # not the user's
            replay = folder / layout.REPLAY
        if replay and replay.is_file():
            self.files[layout.REPLAY] = replay

    def _card(self, repo_id: str) -> bytes:
        script, *modules = self.sources or [""]
        player = script_code.player(self.sources.get(script, b""))
        edited, has_video = player is not None and not models.is_stock(player), layout.REPLAY in self.files
        card = model_card.write(self.flags, self.returns, repo_id, self.algo_name, script, has_video, modules, edited)
        return card.encode()

    def push(self, repo_id: str, public: bool, ours: _Identity | None, revision: str = "main", pr: bool = False) -> str:
        _require_valid(repo_id)
        api = HfApi()
        repo = _retrying(lambda: api.create_repo(repo_id, private=not public, exist_ok=True))
        uploads = {"README.md": self._card(repo.repo_id)} | self.files

        def commit() -> None:
            info, held = _look(repo.repo_id, public, ours)
            place = f"the {'private' if info.private else 'public'} repository {repo.repo_id}"
            console.say(f"Uploading to {place}: {', '.join(uploads)}")
            if withheld := [config.flag(name) for name, value in self.flags.items() if value == models.WITHHELD]:
                console.say(f"Withheld, since it may hold a path, the host's name or a key: {', '.join(withheld)}")
            if public and info.private:
                console.say("--public leaves an existing repository private; change that in its settings on the Hub.")
            if revision != "main" and not pr:
                api.create_branch(repo.repo_id, branch=revision, exist_ok=True)
            replaced = (layout.EVENTS, layout.REPLAY, f"*{layout.SUFFIX}")  # they would describe an earlier upload
            present = set(api.list_repo_files(repo.repo_id, revision=revision)) - uploads.keys()
            stale = {
                name
                for name in present
                if name in held.get("code", ()) or any(fnmatch(name, kind) for kind in replaced)
            }
            api.create_commit(
                repo.repo_id,
                [
                    *map(CommitOperationDelete, stale),
                    *(CommitOperationAdd(name, content) for name, content in uploads.items()),
                ],
                commit_message=f"Upload {self.algo_name} on {self.flags['env_id']}",
                revision=revision,
                create_pr=pr,
                parent_commit=info.sha if ours else None,  # if another run got there first, this is a 412
            )

        _retrying(commit)
        return str(repo)


def upload_run(folder: Path, entity: str | None = None, repo_id: str | None = None, public: bool = False) -> str:
    """Upload a finished run from what its folder holds. A failure names the command that tries again."""
    saved, summary = layout.read_config(folder), layout.read_summary(folder)
    args = SimpleNamespace(**saved["args"])
    require(summary, f"{folder} has not finished; continue it with --resume")
    evaluation = (summary or {}).get("evaluation")
    require(
        evaluation is not None and models.path_in(folder, args.exp_name).exists(),
        f"{folder} has no evaluated model; run its script with --resume and --save-model first",
    )
    assert evaluation
    upload = _Upload(args, evaluation["returns"], saved["algorithm"].upper(), folder, "")
    try:
        if repo_id:
            return upload.push(repo_id, public, None)
        for name in _candidates(entity or args.hf_entity, args, saved["wandb_id"]):
            try:
                return upload.push(name, public, _Identity(saved["wandb_id"], args.total_timesteps))
            except _Taken:
                console.say(f"{name} holds another run, or a later result of this one.")
        raise UsageError("name a repository for this run with --hf-repository")
    except UsageError:
        raise
    except HUB_ERRORS as error:
        again = {"hf_entity": entity, "hf_repository": repo_id, "public": public or None}
        retry = config.command_line(["python", "-m", "cleanrl_utils.huggingface", str(folder)], again)
        raise RunError(
            f"the upload failed ({first_line(error)}), and the run is whole. Try again with\n{retry}"
        ) from None


def download(repo_id: str, exp_name: str | None) -> tuple[Path, Path | None]:
    """Fetch a repository's model file and its `config.json`, if it has one. No code is downloaded.

    Where the Hub cannot be reached, the files of the last download serve.
    """
    _require_valid(repo_id)
    wanted = [f"*{layout.SUFFIX}", layout.CONFIG]
    try:
        folder = Path(_retrying(lambda: snapshot_download(repo_id, allow_patterns=wanted), RETRY_SECONDS[:2]))
    except HUB_ERRORS as error:
        remedy = "check the name, `hf auth login`, and that HF_HUB_OFFLINE is unset"
        raise UsageError(f"cannot download {repo_id} ({first_line(error)}); {remedy}") from None
    found = list(folder.rglob(wanted[0]))
    found = [path for path in found if path.stem == exp_name] or found
    require(len(found) == 1, f"{repo_id} holds {len(found)} {layout.SUFFIX} files; --exp-name must pick one")
    return found[0], folder / layout.CONFIG if (folder / layout.CONFIG).exists() else None


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.Parser(prog="python -m cleanrl_utils.huggingface", description=__doc__.splitlines()[0])
    parser.add_argument("run_dir", type=console.path, help="a finished run that saved its model")
    parser.add_argument("--hf-entity", help="the user or organisation (default: the run's, else the one logged in)")
    parser.add_argument(
        "--hf-repository", help="the whole repository id, in place of the default name; its model is replaced"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--public", action="store_true", help="let anyone see the files")
    add("--private", dest="public", action="store_false", help="upload to a private repository only (the default)")
    args = parser.parse(argv)
    layout.read_config(args.run_dir)
    check_access(args.hf_entity or "")
    print(f"Uploaded: {upload_run(args.run_dir, args.hf_entity, args.hf_repository, args.public)}")
