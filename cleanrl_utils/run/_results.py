"""A run's models and evaluations, along its way and at its end.

The checkpoint holds the evaluations and the best model, so `evaluations.csv` and that snapshot are only its copies.
"""

import contextlib
import math
import re
from pathlib import Path
from typing import Any

import torch

from cleanrl_utils import config
from cleanrl_utils.errors import Diverged, UsageError
from cleanrl_utils.evals import Evaluation, loop
from cleanrl_utils.run._audit import explaining
from cleanrl_utils.run._checkpoints import Checkpoints
from cleanrl_utils.run.tracking import Logs
from cleanrl_utils.storage import layout, models, plain_state, script_code, serialization
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import files
from cleanrl_utils.system.console import say

_COLUMNS = "global_step,split,return,length"


class Results:
    """All of it happens on rank 0."""

    logs: Logs

    def __init__(self, checkpoints: Checkpoints, script: Any) -> None:
        self.checkpoints, self.script = checkpoints, script
        self.folder, self.count, self.args = checkpoints.folder, checkpoints.count, checkpoints.folder.args
        self._snapshot_step = self.count.global_step
        self._unwritten: dict[str, bytes | None] = {}
        self._terms = {
            name: value for name, value in config.plain_flags(self.args).items() if name in models.EVALUATION_FLAGS
        }
        if getattr(self.args, "save_every", 0) or self.args.eval_every:
            files.require_writable(self.folder.path / layout.SNAPSHOTS, "--run-dir")
        if self.args.save_model or self.args.eval_every:  # try now what would fail after hours
            with explaining(script):
                loop.try_out(script, self.args, checkpoints.parts.network)
        self._model()

    def _model(self, snapshot: str = "") -> bytes:
        """A snapshot's label names its run and itself, which tells it from a user's file."""
        label: dict[str, Any] = {"algorithm": self.folder.algorithm, "flags": config.learning_flags_of(self.args)}
        if snapshot:
            label |= {
                "run": self.folder._config["wandb_id"],
                "snapshot": snapshot,
                "flags": label["flags"] | self._terms,
            }
        parts, network = self.checkpoints.parts.now(), self.checkpoints.parts.network
        label["attributes"] = self.checkpoints.model_attributes()
        label["lineage"] = self.folder.lineage()
        label["reward_statistics"] = plain_state.reward_statistics(serialization.live(parts))
        return models.serialized(network, **label, step=self.count.global_step, player=_player(self.folder))

    def _is_ours(self, path: Path) -> bool:
        """Whether the run wrote this snapshot, or this `evaluations.csv`, and no one has changed it."""
        if path.name == layout.EVALUATIONS:
            rows = rb"(?:,level)?\n(?:\d+,(?:train|test),[-+.\w]+,\d+(?:,\d*)?\n)*+"
            return bool(re.fullmatch(_COLUMNS.encode() + rows, path.read_bytes()))
        with contextlib.suppress(UsageError):
            label = models.read(path).label
            return (label.get("run"), label.get("snapshot")) == (self.folder._config["wandb_id"], path.stem)
        return False

    def _try_writing(self, contents: dict[str, bytes | None]) -> None:
        """What cannot be written waits in memory, for the next snapshot, evaluation or the run's end."""
        self._unwritten |= contents
        try:
            self.catch_up()
        except OSError as error:
            say(f"warning: cannot write {' or '.join(self._unwritten)} ({error.strerror}); it will be tried again.")

    def catch_up(self) -> None:
        self.logs.flush()  # which follows a folder that has moved
        for name in reversed(list(self._unwritten)):  # newest first, so that one failure holds up no later file
            self.folder._store({name: self._unwritten[name]}, self._is_ours)
            del self._unwritten[name]

    def _copies(self) -> dict[str, bytes | None]:
        history = self.checkpoints.results["history"]
        return {
            layout.EVALUATIONS: _table(history["evaluations"]) if history["evaluations"] else None,
            layout.BEST: history["best"] and history["best"]["model"].numpy().tobytes(),
        }

    def rewind(self) -> None:
        """Take the files back to the checkpoint. Later ones came from weights that the run no longer has."""
        later = [step for step in layout.snapshot_steps(self.folder.path) if step > self.count.global_step]
        self.folder._store(self._copies() | dict.fromkeys(map(layout.snapshot_name, later)), self._is_ours)

    def snapshot_if_due(self) -> None:
        """Before the checkpoint of the same step, so that a resume never lacks one."""
        step, every = self.count.global_step, getattr(self.args, "save_every", 0)
        if every and step // every > self._snapshot_step // every:
            self.checkpoints.require_sound_network()
            self._snapshot_step = step
            self._try_writing({layout.snapshot_name(step): self._model(str(step))})

    def evaluate(self, video_name: str | None) -> Evaluation:
        step, before = self.count.global_step, self.checkpoints.results
        self.checkpoints.require_sound_network()
        evaluation = loop.evaluate(self.script, self.args, self.checkpoints.parts.network, video_name)
        if not math.isfinite(evaluation.mean):
            raise Diverged(f"the evaluation's mean return is {evaluation.mean}")
        say(f"Evaluation at step {step:,}: {evaluation}")
        scalars = {"eval/mean_return": evaluation.mean}
        if evaluation.held_out:
            scalars |= {
                "eval/train_levels_return": evaluation.mean,
                "eval/test_levels_return": evaluation.held_out.mean,
            }
        if step > before["evaluated_step"]:
            self.logs.scalars(scalars, step)

        splits = [split for split in before["history"]["evaluations"] if split["step"] < step]
        for name, played in {"train": evaluation, "test": evaluation.held_out}.items():
            if played:
                episodes = {"returns": [*map(float, played.returns)], "lengths": [*map(int, played.lengths)]}
                splits.append({"step": step, "split": name, **episodes, "levels": played.levels})
        history = {"evaluations": splits, "best": self._best(before["history"]["best"], evaluation.mean)}
        self.checkpoints.results = {"evaluated_step": step, "history": history}
        self._try_writing(self._copies())
        return evaluation

    def _best(self, best: Any, score: float) -> Any:
        """Held-out levels have no say in it, or they would no longer be held out."""
        step, to_beat = self.count.global_step, best["score"] if best else -math.inf
        if best and best["terms"] != self._terms:  # the scores do not compare
            to_beat, name = -math.inf, f"{layout.EARLIER}/best-until-step-{step}{layout.SUFFIX}"
            say(f"The evaluation's flags have changed, so the best model is chosen anew. The former one is {name}.")
            self._try_writing({name: best["model"].numpy().tobytes()})
        if (best or self.args.eval_every) and score >= to_beat:
            model = torch.frombuffer(bytearray(self._model("best")), dtype=torch.uint8)
            return {"step": step, "score": score, "terms": self._terms, "model": model}
        return best

    def conclude(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """Save the final model and evaluate it. `state` is the last checkpoint."""
        folder, evaluation, replay = self.folder, None, None
        folder.require_ours()
        if self.args.save_model or folder._models():  # an extended run must not keep an outdated model
            name = layout.model_name(self.args.exp_name)
            folder._publish({name: self._model()})
            folder._publish(dict.fromkeys(set(folder._models()) - {name}))
            say(f"Model: {folder.path / name}")
        if self.args.save_model or self.args.eval_every:
            video_name = f"{folder.name}-eval" if self.args.capture_video else None
            evaluation = self.evaluate(video_name)
            # So that an extended run keeps this evaluation.
            self.checkpoints.save(state | self.checkpoints.results | {"log_sizes": self.logs.sizes()}, again=True)
            for episode, score in enumerate(evaluation.returns):
                self.logs.scalars({"eval/episodic_return": score}, episode)
            replay = layout.newest_video(layout.VIDEOS / video_name) if video_name else None
        folder._store(self._copies(), self._is_ours)
        folder._publish({layout.REPLAY: replay.read_bytes() if replay else None})
        self.catch_up()
        if best := self.checkpoints.results["history"]["best"]:
            say(f"Best model: from step {best['step']:,}, with a mean return of {best['score']:.2f}")
        return evaluation.as_dict() if evaluation else None


def _table(evaluations: list[dict[str, Any]]) -> bytes:
    has_levels = any(split["levels"] for split in evaluations)
    lines = [f"{_COLUMNS},level" if has_levels else _COLUMNS]
    for split in evaluations:
        levels = split["levels"] or [""] * len(split["returns"])
        for score, length, level in zip(split["returns"], split["lengths"], levels, strict=True):
            line = f"{split['step']},{split['split']},{round(score, 6)},{length}"
            lines.append(f"{line},{level}" if has_levels else line)
    return "\n".join([*lines, ""]).encode()


def _player(folder: RunFolder) -> str | None:
    return script_code.player(folder._sources.get(folder.script.name, b""))
