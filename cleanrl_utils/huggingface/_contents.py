"""The files of an upload, without paths, credentials or the name of the machine."""

import json
import re
import socket
from pathlib import Path
from typing import Any

from cleanrl_utils import config
from cleanrl_utils.storage import event_logs, layout, models, serialization

_PUBLISHED = ("format_version", "algorithm", "script", "run_name", "wandb_id", "free_flags", "device", "versions")
_LOCAL_FLAGS = ("run_dir", "load_model", "wandb_entity")
_SECRETS = "key|token|secret|passw"


def _is_local(value: object) -> bool:
    """Whether text may hold a path, the host's name or a credential. It is then withheld whole, and never altered."""
    host = re.escape(socket.gethostname().partition(".")[0])
    pattern = rf"[/\\]|(?<![a-z0-9]){host}(?![a-z0-9])|{_SECRETS}"
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and re.search(pattern, item, re.IGNORECASE) for item in items)


def public_flags(flags: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A withheld flag is left out where playing can do without it. `saved` is the run's `config.json`, or empty."""
    learning, defaults = config.learning_flags(flags, saved.get("free_flags", ())), saved.get("defaults", {})
    public = {}
    for name, value in flags.items():
        if name in ("env_id", "exp_name") or not (_is_local(value) or (name in _LOCAL_FLAGS and value)):
            public[name] = value
        elif name in learning and value != defaults.get(name):
            public[name] = models.WITHHELD
    return public


def model_file(model: models.Model, saved: dict[str, Any]) -> bytes:
    label = model.label
    if not label:
        return model.path.read_bytes()
    attributes = {name: value for name, value in label.get("attributes", {}).items() if not _is_local(value)}
    label |= {"flags": public_flags(label["flags"], saved), "attributes": attributes}
    weights: Any = models.read(model.path).weights
    weights._metadata[""]["onefile_rl"] = json.dumps(label)
    return serialization.dump(weights)


def config_file(saved: dict[str, Any], code: list[str]) -> bytes:
    """`code` names the uploaded source files, so that the next upload can remove those that it lacks."""
    public = {key: saved[key] for key in (*_PUBLISHED, "git_commit") if key in saved}
    public |= {key: public_flags(saved[key], saved) for key in ("args", "defaults") if key in saved}
    return json.dumps(public | {"code": code}, indent=2).encode() + b"\n"


def event_files(folder: Path) -> dict[str, bytes]:
    """TensorBoard puts the host's name into a file's."""
    return {
        f"events.out.tfevents.{path.name.split('.')[3]}.run.{number}": event_logs.curves_only(path)
        for number, path in enumerate(layout.event_files(folder))
    }
