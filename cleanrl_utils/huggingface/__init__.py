"""Share a finished run on the Hugging Face Hub.

python -m cleanrl_utils.huggingface RUN_DIR

Nothing goes to a public repository unless `public` is given. A repository holds one run, so a run replaces only its
own earlier upload, unless the user names the repository.
"""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, snapshot_download
from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import httpx

from cleanrl_utils import config, title
from cleanrl_utils.errors import RunError, UsageError, require
from cleanrl_utils.huggingface.contents import Contents
from cleanrl_utils.storage import layout, models
from cleanrl_utils.system import console, files
from cleanrl_utils.system.console import first_line, say

RETRY_SECONDS = (1, 3, 9, 27)
_MODELS = f"*{layout.SUFFIX}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = console.Parser(prog="python -m cleanrl_utils.huggingface", description=__doc__.splitlines()[0])
    parser.add_argument("run_dir", type=console.path, help="a finished run that saved its model")
    parser.add_argument("--hf-entity", help="the user or organisation (default: the run's, else the one logged in)")
    parser.add_argument("--hf-repository", help="user/name, in place of the default name; its model is replaced")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--public", action="store_true", help="let anyone see the files")
    add("--private", dest="public", action="store_false", help="upload to a private repository only (the default)")
    args = parser.parse(argv)
    layout.read_config(args.run_dir)
    _check_access(args.hf_entity)
    print(f"Uploaded: {upload_run(args.run_dir, args.hf_entity, args.hf_repository, args.public)}")


def announce(args: Any, run_id: str, sources: Sequence[str]) -> None:
    """Before training: stop if the upload would be refused afterwards, and say what will go where."""
    owner, public = _check_access(args.hf_entity), getattr(args, "public", False)
    repo = _request(
        lambda: _choose_repository(owner, vars(args), run_id, public, create=False),
        "--upload-model: the Hub did not describe the repository",
    )
    repo.require_allowed(public)
    say(f"After training, the model, flags, curves, any video and {', '.join(sources)} go to {repo}.")


def upload_run(folder: Path, entity: str | None = None, repo_id: str | None = None, public: bool = False) -> str:
    """Upload a finished run from what its folder holds, and return the URL."""
    saved, summary = layout.read_config(folder), layout.read_summary(folder) or {}
    flags = saved["args"]
    require(
        summary.get("evaluation") and models.path_in(folder, flags["exp_name"]).exists(),
        f"{folder} has no finished and evaluated model; run its script with --resume and --save-model first",
    )
    contents = Contents(folder, flags, summary["evaluation"]["returns"], title(saved["algorithm"]))

    def upload() -> str:
        if repo_id:
            repo = _look_up(repo_id, public)
        else:
            repo = _choose_repository(entity or flags["hf_entity"], flags, saved["wandb_id"], public)
        return _commit(repo, contents, public)

    given = {"hf_entity": entity, "hf_repository": repo_id, "public": public or None}
    again = config.command_line(["python", "-m", "cleanrl_utils.huggingface", str(folder)], given)
    return _request(upload, "the upload failed", f"The run is whole. Try again with\n{again}", is_upload=True)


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
    """Upload a run's model, card, video, configuration, curves and script in one commit, and return the URL.

    The parameters are CleanRL's. Only `public=True`, or its `private=False`, lets anyone else see the files.
    """
    contents = Contents(Path(folder_path), config.plain_flags(args), episodic_returns, algo_name, video_folder_path)
    public = public or not private
    return _request(
        lambda: _commit(_look_up(repo_id, public), contents, public, revision, create_pr),
        "the upload failed",
        is_upload=True,
    )


def download(repo_id: str, exp_name: str | None) -> Path:
    """Fetch a repository's model file, with its `config.json` beside it and no code. Offline, the cache serves."""
    folder = _request(
        lambda: snapshot_download(repo_id, allow_patterns=[_MODELS, layout.CONFIG]),
        f"cannot download {repo_id}",
        "Check the name, `hf auth login`, and that HF_HUB_OFFLINE is unset.",
    )
    found = list(Path(folder).rglob(_MODELS))
    found = [path for path in found if path.stem == exp_name] or found
    require(len(found) == 1, f"{repo_id} holds {len(found)} {layout.SUFFIX} files; --exp-name must pick one")
    return found[0]


def default_repo_id(entity: str, env_id: str, exp_name: str, seed: int) -> str:
    """The slash in ALE/Pong-v5, and whatever else the Hub refuses in a name, becomes a dash.

    An experiment whose name does not come through whole also gets a hash of it, so that no two share a repository.
    """
    stem = re.sub(r"\.{2,}|[^A-Za-z0-9_.]+", "-", f"{env_id}-{exp_name}")
    if len(stem) > 80 or ".." in exp_name or not re.fullmatch(r"(?a)[\w.]+(-[\w.]+)*", exp_name):
        stem = f"{stem[:70]}-{hashlib.sha256(exp_name.encode(errors='replace')).hexdigest()[:8]}"
    name = re.sub("-+", "-", f"{stem}-seed{seed}").lstrip("-.")
    return f"{entity}/{name}" if entity else name


class _Repository(NamedTuple):
    """As it was when it was looked up."""

    id: str
    is_private: bool
    head: str | None  # its last commit
    has_model: bool
    config: dict[str, Any]  # its `config.json`

    def __str__(self) -> str:
        return f"the {'private' if self.is_private else 'public'} repository {self.id}"

    def require_allowed(self, public: bool) -> None:
        require(
            public or self.is_private,
            f"{self.id} is public, so nothing is uploaded to it without --public. If the script lacks that flag, train "
            "with --save-model, and upload with: python -m cleanrl_utils.huggingface RUN --public",
        )


def _look_up(repo_id: str, public: bool, create: bool = True) -> _Repository:
    api = HfApi()
    if create:  # which changes nothing in a repository that exists, not even its visibility
        repo_id = api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
    try:
        info = api.model_info(repo_id)
    except RepositoryNotFoundError:
        if create:
            raise
        return _Repository(repo_id, not public, None, False, {})
    names, saved = [file.rfilename for file in info.siblings or ()], {}
    if layout.CONFIG in names:
        saved = files.read_json(Path(str(api.hf_hub_download(repo_id, layout.CONFIG, revision=info.sha))))
    return _Repository(repo_id, bool(info.private), info.sha, any(fnmatch(name, _MODELS) for name in names), saved)


def _choose_repository(
    owner: str, flags: dict[str, Any], run_id: str, public: bool, create: bool = True
) -> _Repository:
    """The default one; or, if that holds another run or a later result of this one, one named after the run's id."""
    for exp_name in (flags["exp_name"], f"{flags['exp_name']}-{run_id}"):
        repo = _look_up(default_repo_id(owner, flags["env_id"], exp_name, flags["seed"]), public, create)
        is_ours = repo.config.get("wandb_id") == run_id
        if not repo.has_model or (is_ours and repo.config["args"]["total_timesteps"] <= flags["total_timesteps"]):
            return repo
        say(f"{repo.id} holds another run, or a later result of this one.")
    raise UsageError(
        "name a repository for this run: python -m cleanrl_utils.huggingface RUN --hf-repository user/name"
    )


def _commit(repo: _Repository, contents: Contents, public: bool, revision: str = "main", as_pr: bool = False) -> str:
    repo.require_allowed(public)
    api, uploads = HfApi(), contents.files(repo.id)
    say(f"Uploading to {repo}: {', '.join(uploads)}")
    if withheld := [config.flag(name) for name, value in contents.flags.items() if value == models.WITHHELD]:
        say(f"Withheld, since it may hold a path, the host's name or a key: {', '.join(withheld)}")
    if public and repo.is_private:
        say("--public leaves an existing repository private; change that in its settings on the Hub.")
    if revision != "main" and not as_pr:
        api.create_branch(repo.id, branch=revision, exist_ok=True)

    operations: list[Any] = [CommitOperationAdd(name, content) for name, content in uploads.items()]
    earlier_upload = (layout.EVENTS, layout.REPLAY, _MODELS)
    for name in set(api.list_repo_files(repo.id, revision=revision)) - uploads.keys():
        if name in repo.config.get("code", ()) or any(fnmatch(name, pattern) for pattern in earlier_upload):
            operations.append(CommitOperationDelete(name))
    api.create_commit(
        repo.id,
        operations,
        commit_message=f"Upload a model for {contents.flags['env_id']}",
        revision=revision,
        create_pr=as_pr,
        # If another upload has landed since the look-up, the Hub answers 412, and the next attempt looks again.
        parent_commit=repo.head if revision == "main" else None,
    )
    return f"{api.endpoint}/{repo.id}"


def _check_access(entity: str | None) -> str:
    """Check that the token can write to `entity`. Returns that, or the name of the user who is logged in."""
    user = _request(
        HfApi().whoami,
        "uploading needs a Hub token, and there is none that the Hub accepts",
        "Run `hf auth login`, or set HF_TOKEN. Without a network, use --save-model and upload later with "
        "`python -m cleanrl_utils.huggingface RUN_DIR`.",
    )
    role = user.get("auth", {}).get("accessToken", {}).get("role")
    require(role != "read", "the Hub token is read-only; run `hf auth login` with a write token")
    names = [user["name"], *(org["name"] for org in user.get("orgs", []))]
    entity = entity or user["name"]
    require(
        entity.lower() in map(str.lower, names),
        f"--hf-entity {entity}: this token can write to {', '.join(names)} only",
    )
    return entity


def _request(request: Callable[[], Any], failure: str, advice: str = "", is_upload: bool = False) -> Any:
    """Call `request`, and again after a timeout or a server's error. An upload is retried for longer."""
    waits = list(RETRY_SECONDS if is_upload else RETRY_SECONDS[:2])
    while True:
        try:
            return request()
        except (UsageError, HFValidationError) as error:
            raise UsageError(first_line(error)) from None
        except (httpx.HTTPError, OSError, ValueError) as error:
            if not (waits and _is_temporary(error)):
                kind = RunError if is_upload else UsageError
                raise kind(f"{failure} ({first_line(error)}). {advice}") from error
            say(f"The Hub did not answer ({first_line(error)}); trying again in {waits[0]} s.")
            time.sleep(waits.pop(0))


def _is_temporary(error: Exception) -> bool:
    if isinstance(error, httpx.TransportError | ConnectionError | TimeoutError):  # Xet raises the built-in ones
        return not isinstance(error, OfflineModeIsEnabled)
    return getattr(getattr(error, "response", None), "status_code", None) in (408, 412, 429, 500, 502, 503, 504)
