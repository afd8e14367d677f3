"""The files of an upload, without the paths and the name of the machine that trained the run."""

import contextlib
import json
import re
import socket
from pathlib import Path
from typing import Any

from cleanrl_utils.storage import _layout, _logs, _state, models

_PUBLISHED = ("format_version", "algorithm", "script", "run_name", "wandb_id", "free_flags", "device", "versions")
_LOCAL_FLAGS = ("run_dir", "resume", "wandb_entity")
_FOLDERS = re.compile(r"(?:file://|(?<![\w.:/~])~?)/(?:[^/\s\"',;:]+/)+")  # of a path within other text


def public_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Of a path, only the last name stays."""
    public = {name: None if name in _LOCAL_FLAGS else _without_paths(value) for name, value in flags.items()}
    return public | ({"load_model": Path(flags["load_model"]).name} if flags.get("load_model") else {})


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~/", "../")):
        return Path(value).name
    with contextlib.suppress(ValueError):
        if isinstance(nested := json.loads(value), dict | list):  # as in --env-kwargs
            public = _without_paths(nested)
            return value if public == nested else json.dumps(public)
    return _FOLDERS.sub("", re.sub(rf"(?<=//){re.escape(socket.gethostname())}\b", "localhost", value))


def model_file(model: models.Model) -> bytes:
    label = model.label
    if not label:
        return model.path.read_bytes()
    label |= {"flags": public_flags(label["flags"]), "attributes": _without_paths(label.get("attributes", {}))}
    weights: Any = models.read(model.path).weights
    weights._metadata[""]["onefile_rl"] = json.dumps(label)
    return _state.dump(weights)


def config_file(saved: dict[str, Any]) -> bytes:
    public = {key: saved[key] for key in (*_PUBLISHED, "git_commit") if key in saved}
    public |= {key: public_flags(saved[key]) for key in ("args", "defaults") if key in saved}
    return json.dumps(public, indent=2).encode() + b"\n"


def event_files(folder: Path) -> dict[str, bytes]:
    """TensorBoard puts the host's name into a file's."""
    return {
        f"events.out.tfevents.{path.name.split('.')[3]}.run.{number}": _logs.curves_only(path)
        for number, path in enumerate(_layout.event_files(folder))
    }
