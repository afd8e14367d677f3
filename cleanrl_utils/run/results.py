"""A run's models and evaluations, along its way and at its end. All of it happens on rank 0.

The checkpoint holds the evaluations and the best model, so `evaluations.csv` and that snapshot are only copies.
"""

import contextlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from cleanrl_utils import VIDEOS, config
from cleanrl_utils.envs import ids
from cleanrl_utils.errors import Diverged, Stopped, UsageError
from cleanrl_utils.evals import Evaluation, loop
from cleanrl_utils.run.logs import Logs
from cleanrl_utils.run.parts import Parts
from cleanrl_utils.storage import csv_logs, layout, migrations, models, plain_state, script_code, serialization
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import files
from cleanrl_utils.system.console import readable, say

_COLUMNS = "global_step,split,return,length"
_TABLE_AS_WRITTEN = re.compile(_COLUMNS.encode() + rb"(?:,level)?\n(?:\d+,(?:train|test),[-+.\w]+,\d+(?:,\d*)?\n)*+")


class Results:
    def __init__(
        self, script: Any, args: Any, folder: RunFolder, parts: Parts, count: SimpleNamespace, saved: dict[str, Any]
    ) -> None:
        """Tries now what would fail after hours, and writes nothing. `saved` is the checkpoint, or empty."""
        self._script, self._args, self._folder, self._parts, self._count = script, args, folder, parts, count
        self._save_every, self._snapshot_step = getattr(args, "save_every", 0), count.global_step
        self._terms = {
            name: value for name, value in config.plain_flags(args).items() if name in models.EVALUATION_FLAGS
        }
        self._waiting: dict[str, bytes | None] = {}  # files that could not be written yet
        # For checkpoints. It is replaced and never changed in place, so an earlier copy stays as it was.
        self.state = {
            "evaluated_step": saved.get("evaluated_step", 0),
            "history": saved.get("history", {"evaluations": [], "best": None}),
        }
        if self._save_every or args.eval_every:
            files.require_writable(folder.path / layout.SNAPSHOTS, "--run-dir")
        if args.eval_every or (args.save_model and ids.of(args).games_at_once > 1):  # it opens one more environment
            with contextlib.suppress(Stopped):  # the first checkpoint will see the signal
                loop.try_out(script, args, parts.network)
        models.serialized(parts.network)

    def begin(self, logs: Logs, source: bytes) -> None:
        """Take the files back to the checkpoint. Later ones came from weights that the run no longer has."""
        self._logs, self._player = logs, script_code.player(source)
        later = [step for step in layout.snapshot_steps(self._folder.path) if step > self._count.global_step]
        self._folder.store(self._copies() | dict.fromkeys(map(layout.snapshot_name, later)), self._is_ours)

    def snapshot_if_due(self) -> None:
        """Before the checkpoint of the same step, so that a resume never lacks one."""
        if self._is_due(self._save_every, self._snapshot_step):
            self._parts.require_sound_network()
            self._snapshot_step = step = self._count.global_step
            self._try_writing({layout.snapshot_name(step): self._model(snapshot=str(step))})

    def is_evaluation_due(self) -> bool:
        return self._is_due(self._args.eval_every, self.state["evaluated_step"])

    def _is_due(self, every: int | None, last_step: int) -> bool:
        return bool(every and self._count.global_step // every > last_step // every)

    def evaluate(self, video_name: str | None = None) -> Evaluation:
        step = self._count.global_step
        self._parts.require_sound_network()
        evaluation = loop.evaluate(self._script, self._args, self._parts.network, video_name)
        if not math.isfinite(evaluation.mean):
            raise Diverged(f"the evaluation's mean return is {evaluation.mean}")
        say(f"Evaluation at step {step:,}: {evaluation}")
        scalars = {"eval/mean_return": evaluation.mean}
        if evaluation.held_out:
            scalars["eval/train_levels_return"] = evaluation.mean
            scalars["eval/test_levels_return"] = evaluation.held_out.mean
        if step > self.state["evaluated_step"]:
            self._logs.scalars(scalars, step)

        splits = [split for split in self.state["history"]["evaluations"] if split["step"] < step]
        for name, played in {"train": evaluation, "test": evaluation.held_out}.items():
            if played:
                episodes = {"returns": [*map(float, played.returns)], "lengths": [*map(int, played.lengths)]}
                splits.append({"step": step, "split": name, **episodes, "levels": played.levels})
        self.state = {"evaluated_step": step, "history": {"evaluations": splits, "best": self._best(evaluation.mean)}}
        self._try_writing(self._copies())
        return evaluation

    def _best(self, score: float) -> Any:
        """Held-out levels have no say in it, or they would no longer be held out."""
        step, best = self._count.global_step, self.state["history"]["best"]
        to_beat = best["score"] if best else -math.inf
        if best and migrations.evaluation_flags(best["terms"]) != migrations.evaluation_flags(self._terms):
            to_beat, name = -math.inf, f"{layout.EARLIER}/best-until-step-{step}{layout.SUFFIX}"
            say(f"The evaluation's flags have changed, so the best model is chosen anew. The former one is {name}.")
            self._try_writing({name: best["model"].numpy().tobytes()})
        if (best or self._args.eval_every) and score >= to_beat:
            model = torch.frombuffer(bytearray(self._model(snapshot="best")), dtype=torch.uint8)
            return {"step": step, "score": score, "terms": self._terms, "model": model}
        return best

    def conclude(self, save_checkpoint: Callable[[], None]) -> dict[str, Any] | None:
        """Save the final model and evaluate it. Returns the evaluation, for the summary."""
        args, folder, evaluation, replay = self._args, self._folder, None, None
        if args.save_model or folder.models():  # an extended run must not keep an outdated model
            name = layout.model_name(args.exp_name)
            folder.store_outputs({name: self._model()})
            folder.store_outputs(dict.fromkeys(set(folder.models()) - {name}))
            say(f"Model: {folder.path / name}")
        if args.save_model or args.eval_every:
            video_name = f"{folder.name}-eval" if args.capture_video else None
            evaluation = self.evaluate(video_name)
            save_checkpoint()  # so that an extended run keeps this evaluation
            for episode, score in enumerate(evaluation.returns):
                self._logs.scalars({"eval/episodic_return": score}, episode)
            replay = layout.newest_video(VIDEOS / video_name) if video_name else None
        folder.store_outputs({layout.REPLAY: replay.read_bytes() if replay else None})
        self._waiting |= self._copies()
        self.write_waiting()
        if best := self.state["history"]["best"]:
            say(f"Best model: from step {best['step']:,}, with a mean return of {readable(best['score'])}")
        return evaluation.as_dict() if evaluation else None

    def _model(self, snapshot: str = "") -> bytes:
        """The content of a model file. A snapshot's label names its run and itself, which tells it from a user's."""
        label = {
            "algorithm": self._folder.config["algorithm"],
            "flags": config.learning_flags_of(self._args),
            "attributes": self._parts.model_attributes(),
            "lineage": self._folder.config["lineage"],
            "reward_statistics": plain_state.reward_statistics(serialization.live(self._parts.now())),
            "step": self._count.global_step,
            "player": self._player,
        }
        if snapshot:
            label |= {"run": self._folder.run_id, "snapshot": snapshot, "flags": label["flags"] | self._terms}
        return models.serialized(self._parts.network, **label)

    def _copies(self) -> dict[str, bytes | None]:
        evaluations, best = self.state["history"]["evaluations"], self.state["history"]["best"]
        return {
            layout.EVALUATIONS: _table(evaluations) if evaluations else None,
            layout.BEST: best["model"].numpy().tobytes() if best else None,
        }

    def _is_ours(self, path: Path) -> bool:
        """Whether the run wrote this snapshot, or this `evaluations.csv`, and no one has changed it."""
        if path.name == layout.EVALUATIONS:
            return bool(_TABLE_AS_WRITTEN.fullmatch(path.read_bytes()))
        with contextlib.suppress(UsageError):
            label = models.read(path).label
            return (label.get("run"), label.get("snapshot")) == (self._folder.run_id, path.stem)
        return False

    def _try_writing(self, contents: dict[str, bytes | None]) -> None:
        """What cannot be written waits in memory, for the next snapshot, evaluation or the run's end."""
        self._waiting |= contents
        try:
            self.write_waiting()
        except OSError as error:
            say(f"warning: cannot write {' or '.join(self._waiting)} ({error.strerror}); it will be tried again.")

    def write_waiting(self) -> None:
        self._logs.flush()
        for name in reversed(list(self._waiting)):  # newest first, so that one failure holds up no later file
            self._folder.store({name: self._waiting[name]}, self._is_ours)
            del self._waiting[name]


def _table(evaluations: list[dict[str, Any]]) -> bytes:
    has_levels = any(split["levels"] for split in evaluations)
    lines = [f"{_COLUMNS},level" if has_levels else _COLUMNS]
    for split in evaluations:
        levels = split["levels"] or [""] * len(split["returns"])
        for score, length, level in zip(split["returns"], split["lengths"], levels, strict=True):
            line = f"{split['step']},{split['split']},{csv_logs.rounded(score)},{length}"
            lines.append(f"{line},{level}" if has_levels else line)
    return "\n".join([*lines, ""]).encode()
