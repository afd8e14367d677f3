"""The files of an upload, without paths, credentials or the name of the machine."""

import json
import re
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cleanrl_utils import config
from cleanrl_utils.errors import require
from cleanrl_utils.huggingface import model_card
from cleanrl_utils.storage import event_logs, layout, migrations, models, script_code

# Of `config.json`, these keys are uploaded as they are, and the flags once they are filtered. No others are.
_PUBLIC_KEYS = (
    *("format_version", "algorithm", "script", "run_name", "wandb_id"),
    *("free_flags", "device", "versions", "git_commit"),
)
_PRIVATE_FLAGS = ("run_dir", "load_model", "wandb_entity")


class Contents:
    """Read from a run folder; or, for CleanRL's `push_to_hub`, from any folder with a model in it."""

    def __init__(
        self, folder: Path, flags: dict[str, Any], returns: Sequence[float], algo_name: str, videos: str | Path = ""
    ) -> None:
        require(len(returns), "there are no evaluation returns to put on the card")
        self._returns, self._algo_name = list(map(float, returns)), algo_name
        self._saved = saved = layout.read_config(folder) if (folder / layout.CONFIG).exists() else {}
        self.flags = self._public(flags)

        model = models.read(models.path_in(folder, flags["exp_name"]))
        script = layout.script_copy(folder, saved) if saved else Path(sys.argv[0])
        self._sources = {}
        if script.suffix == ".py" and script.is_file():
            trained_with = models.sources_of(model._replace(script=script, flags=flags))
            self._sources = trained_with or script_code.collect(script, flags["env_id"])
        self._files: dict[str, Any] = {model.path.name: self._model_file(model), **self._sources}

        for number, path in enumerate(layout.event_files(folder)):  # TensorBoard's own names hold the host's
            self._files[f"events.out.tfevents.{path.name.split('.')[3]}.run.{number}"] = event_logs.curves_only(path)
        if saved:
            public = {key: saved[key] for key in _PUBLIC_KEYS if key in saved}
            public |= {key: self._public(saved[key]) for key in ("args", "defaults") if key in saved}
            public["code"] = list(self._sources)  # so that the next upload can remove those that it lacks
            self._files[layout.CONFIG] = json.dumps(public, indent=2).encode()
        if videos and (newest := layout.newest_video(Path(videos))):
            self._files[layout.REPLAY] = newest
        elif (folder / layout.REPLAY).is_file() and migrations.is_output(saved, layout.REPLAY):
            self._files[layout.REPLAY] = folder / layout.REPLAY

    def files(self, repo_id: str) -> dict[str, Any]:
        """The bytes or the path of each file, by its name in the repository."""
        script, *modules = self._sources or [""]
        player = script_code.player(self._sources.get(script, b""))
        is_edited, has_video = player is not None and not models.is_stock(player), layout.REPLAY in self._files
        card = model_card.write(
            self.flags, self._returns, repo_id, self._algo_name, script, has_video, modules, is_edited
        )
        return {"README.md": card.encode()} | self._files

    def _public(self, flags: dict[str, Any]) -> dict[str, Any]:
        """A private flag is left out if the model plays the same without it, and otherwise marked as withheld."""
        learning = config.learning_flags(flags, self._saved.get("free_flags", ()))
        public = {}
        for name, value in flags.items():
            is_private = _is_private(value) or (name in _PRIVATE_FLAGS and value)
            if not is_private or name in ("env_id", "exp_name"):  # those two name the repository
                public[name] = value
            elif name in learning and value != self._saved.get("defaults", {}).get(name):
                public[name] = models.WITHHELD
        return public

    def _model_file(self, model: models.Model) -> bytes:
        if not model.label:
            return model.path.read_bytes()
        attributes = {key: value for key, value in model.label.get("attributes", {}).items() if not _is_private(value)}
        return models.dump(model.weights, model.label | {"flags": self._public(model.flags), "attributes": attributes})


def _is_private(value: object) -> bool:
    """Whether text may hold a path, the host's name or a credential. It is then withheld whole, and never altered."""
    if isinstance(value, list):
        return any(map(_is_private, value))
    host = re.escape(socket.gethostname().partition(".")[0])
    pattern = rf"(?i)[/\\]|(?<![a-z0-9]){host}(?![a-z0-9])|key|token|secret|passw"
    return isinstance(value, str) and bool(re.search(pattern, value))
