"""What a run keeps along its way: snapshots, evaluations and the best model. All of it happens on rank 0."""

import math
from typing import Any

import torch
from torch import nn

from cleanrl_utils import _script, config
from cleanrl_utils.evals import Evaluation
from cleanrl_utils.storage import _layout, _player, _snapshots, models
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system._console import say


def model_file(folder: RunFolder, network: nn.Module, **label: Any) -> bytes:
    flags = config.learning_flags(config.plain_flags(folder.args), _script.free_flags(folder.args))
    flags |= _terms(folder.args) if "snapshot" in label else {}
    player = _player.digest(folder._sources.get(folder.script.name, b""))
    return models._serialized(network, folder.algorithm, flags, player=player, **label)


def _terms(args: Any) -> dict[str, Any]:
    return {name: value for name, value in config.plain_flags(args).items() if name in _snapshots.EVALUATION_FLAGS}


class History:
    """`state` goes into each checkpoint. It is replaced and never changed, so an earlier copy stays as it was."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder, self._looked_at = folder, step
        self.state: dict[str, Any] = {"evaluations": [], "best": None}
        self._every = getattr(folder.args, "save_every", 0)

    def is_due(self, step: int) -> bool:
        return bool(self._every) and step // self._every > self._looked_at // self._every

    def snapshot(self, network: nn.Module, step: int) -> None:
        self._looked_at = step
        self._try_writing({_snapshots.name_of(step): self._model(network, step, str(step))})

    def add(self, evaluation: Evaluation, network: nn.Module, step: int) -> None:
        """Held-out levels have no say in which model is best, or they would no longer be held out."""
        splits = [split for split in self.state["evaluations"] if split["step"] < step]
        for name, played in {"train": evaluation, "test": evaluation.held_out}.items():
            if played:
                episodes = {"returns": [*map(float, played.returns)], "lengths": [*map(int, played.lengths)]}
                splits.append({"step": step, "split": name, **episodes, "levels": played.levels})
        best, terms = self.state["best"], _terms(self.folder.args)
        to_beat = best["score"] if best else -math.inf
        if best and best["terms"] != terms:  # the scores do not compare
            to_beat, name = -math.inf, f"{_layout.EARLIER}/best-until-step-{step}{models.SUFFIX}"
            say(f"The evaluation's flags have changed, so the best model is chosen anew. The former one is {name}.")
            self._try_writing({name: best["model"].numpy().tobytes()})
        if (best or self.folder.args.eval_every) and evaluation.mean >= to_beat:
            model = torch.frombuffer(bytearray(self._model(network, step, _snapshots.BEST)), dtype=torch.uint8)
            best = {"step": step, "score": evaluation.mean, "terms": terms, "model": model}
        self.state = {"evaluations": splits, "best": best}
        self._try_writing(self.files())

    def files(self) -> dict[str, bytes | None]:
        evaluations, best = self.state["evaluations"], self.state["best"]
        return {
            _layout.EVALUATIONS: _snapshots.table(evaluations) if evaluations else None,
            _snapshots.name_of(_snapshots.BEST): best and best["model"].numpy().tobytes(),
        }

    def rewind(self, step: int) -> None:
        """Take the files back to the checkpoint. Later ones came from weights that the run no longer has."""
        later = [later for later in _snapshots.steps_in(self.folder.path) if later > step]
        self.folder._mirror(self.files() | dict.fromkeys(map(_snapshots.name_of, later)))

    def _model(self, network: nn.Module, step: int, name: str) -> bytes:
        return model_file(self.folder, network, run=self.folder._id, step=step, snapshot=name)

    def _try_writing(self, contents: dict[str, bytes | None]) -> None:
        try:
            self.folder._mirror(contents)
        except OSError as error:
            say(f"warning: cannot write {' or '.join(contents)} ({error.strerror}); training goes on.")
        while self.folder.notes:
            say(self.folder.notes.pop(0))
