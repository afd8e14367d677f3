"""One training run's bookkeeping: its folder, logs, checkpoints, stop signals and ending.

The script owns the loop and calls in. Under torchrun every rank makes the same calls, and rank 0 writes.
"""

import errno
import math
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType, SimpleNamespace, TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from cleanrl_utils import config, contract, distributed, seeding
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.envs import guard, seeded
from cleanrl_utils.errors import Diverged, EnvironmentFailed, RunError, Stopped, UsageError, require
from cleanrl_utils.run import _audit, _wrappers, tracking
from cleanrl_utils.run._checkpoints import Checkpoints, Parts, statistics_in
from cleanrl_utils.run.progress import _Metrics
from cleanrl_utils.storage import layout, plain_state
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import console, files, machine, signals


class _AlreadyFinished(BaseException):
    """Leaves the `with` block, so that no script can train a finished run again by omission."""


class Run:
    """Use as `with Run(args, "name", globals(), accelerator) as run`; `contract.py` says what those globals hold.

    `count` has `global_step` and the script's other `counters`, and is restored on a resume.

    The code for models, evaluation, video, wandb and uploads is imported before training, by the runs that use it.
    """

    def __init__(
        self,
        args: Any,
        algorithm: str,
        script: Mapping[str, Any],
        accelerator: Accelerator,
        counters: list[str] | tuple[str, ...] = (),
    ) -> None:
        self._script = contract.checked_script(script)
        _audit.require_fit_flags(args)
        self.args = replace(args, save_model=args.save_model or args.upload_model)
        self.algorithm, self.accelerator = algorithm, accelerator
        self.is_main = distributed.rank() == 0
        self.count = SimpleNamespace(**dict.fromkeys(["global_step", *counters], 0))
        self.logs: tracking.Logs | None = None
        self._folder = RunFolder(self.args, algorithm, Path(self._script.__file__).resolve())
        self._cleanup, self._games = ExitStack(), ExitStack()
        self._envs: Any = None
        self._network: nn.Module | None = None
        self._shapes: dict[str, Any] = {}
        self._checkpoints: Any = None
        self._results: Any = None
        self._first_model: Any = None
        self._has_ranks = not distributed.is_alone()
        self._is_training = self._has_looped = False
        self._vector_steps = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(console.forgiving())
            stack.enter_context(signals.deferred())
            stack.enter_context(distributed.connected(self.accelerator.device))
            stack.callback(self._folder.release)
            self._folder.path, self.name, self.finished, self._state = distributed.on_main(self._claim)
            if self.args.load_model and not self._state and not self.finished:
                from cleanrl_utils.run._first_model import FirstModel

                self._first_model = FirstModel(self._folder, self._script)
                self._folder.origin = self._first_model.origin()
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.accelerator.threads)
            stack.enter_context(seeding.seeded(self.args.seed, self.accelerator.device))
            self._cleanup = stack.pop_all()
        vars(self.count).update(self._state["counters"] if self._state else {})
        if self.finished:
            self.say(f"{self.path} is already finished. A larger --total-timesteps extends it.")
            if self.args.save_model or self.args.eval_every:
                self.say("Its evaluation stays as it was; cleanrl_utils.enjoy plays it under other flags.")
            if self.args.upload_model:
                self.say(f"To upload it: python -m cleanrl_utils.huggingface {shlex.quote(str(self.path))}")
        return self

    def _claim(self) -> tuple[Path, str, bool, dict[str, Any] | None]:
        """Refuse now what would fail after hours of training."""
        args, folder = self.args, self._folder
        require(args.load_model or not getattr(args, "transfer", False), "--transfer needs --load-model")
        require(
            args.load_model != "", "--load-model cannot be empty; name a file or a run folder, or leave the flag out"
        )
        if args.capture_video:
            from cleanrl_utils import video

            video.require_ffmpeg()
        folder.claim()
        if args.upload_model and not folder.finished:
            from cleanrl_utils import huggingface

            huggingface.announce(args, folder.run_id, list(folder._sources))
        return folder.path, folder.name, folder.finished, folder.state

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._failed = error is not None
        if self.logs:  # the caller's frame refers to the run, and would keep a replay buffer until it was collected
            self._cleanup.callback(self._parts.forget_variables)
        if error and self._is_training:
            error = self._after_rescue(error)
        if isinstance(error, Diverged) and self._checkpoints:
            step = self._checkpoints.saved_step
            kept = "" if step is None else f" The checkpoint from step {step:,} is kept."
            error = RunError(f"training diverged by step {self.count.global_step:,}: {error}.{kept}")
        if error and console.is_out_of_memory(error):
            others = ", or lower --workers" if machine.workers_on_this_gpu() > 1 else ""
            error.add_note(self.accelerator.if_out_of_memory + others)
        if error is None or isinstance(error, Stopped | KeyboardInterrupt):
            self._folder._note_state("stopped")
        else:
            self._folder._note_state(f"failed: {console.first_line(error)}")
        try:
            with self._cleanup, self._games:
                if error is None and self._is_training:
                    self._save(self._checkpoints.export())
                    raise RunError(f"train ended without run.finish(). {self._way_back()}")
                if error and not isinstance(error, _AlreadyFinished):
                    raise error
        except OSError as failure:
            is_ours = self.path.absolute() in Path(failure.filename or "").absolute().parents
            if is_ours or failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS):
                raise RunError(f"cannot write to {self.path}: {failure}. {self._way_back()}") from None
            raise
        return True

    def _after_rescue(self, error: BaseException) -> BaseException:
        """Save the last state that is known to be sound, and return the error to end with."""
        checkpoints = self._checkpoints
        try:
            if isinstance(error, Stopped):
                self._is_training = False
                if self.is_main:
                    checkpoints.save(checkpoints.before_this_step())
                if self._results:
                    self._results.catch_up()
                self.say(f"Stopped. {self._way_back()}")
            elif isinstance(error, EnvironmentFailed):
                self._try_saving(checkpoints.before_this_step)
                failure = RunError(f"{error}. {self._way_back()}")
                failure.__cause__ = error.__cause__
                return failure
            elif isinstance(error, Exception) and not isinstance(error, RunError | UsageError) and checkpoints.copy:
                self._try_saving(lambda: checkpoints.copy)
                error.add_note(self._way_back())
        except (OSError, RunError) as failure:
            return failure
        return error

    def _try_saving(self, export: Callable[[], dict[str, Any]]) -> None:
        """After another fault, which is the one to report."""
        with suppress(Exception):
            if self.is_main and (state := export())["counters"]["global_step"] > (self._checkpoints.saved_step or 0):
                self._checkpoints.save(state)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`; empty before the run has finished, and on the other ranks."""
        return (layout.read_summary(self.path) if self.is_main else None) or {}

    def say(self, message: str) -> None:
        """Print a line, once for all ranks."""
        if self.is_main:
            console.say(message)

    def make_envs(self) -> Any:
        """This rank's games, from the script's `make_envs`. Their first `reset` is seeded, anew on a resume."""
        if self.finished:
            raise _AlreadyFinished
        seeds, video_name = self._env_seeds(), self.name if self.args.capture_video and self.is_main else None
        states = seeding.get_states(self.accelerator.device)
        self._envs = guard.closing(self._script.make_envs(self.args, seeds, video_name), self._games)
        _audit.require_fit_games(self._envs, len(seeds))
        if not self._state and _wrappers.may_learn(self._envs):
            self._games.close()  # an environment may allow only one instance at a time
            _wrappers.require_fixed_observations(lambda: self._script.make_envs(self.args, [0]))
            seeding.set_states(states, self.accelerator.device)
            self._envs = guard.closing(self._script.make_envs(self.args, seeds, video_name), self._games)
        stops_at_once = not self._has_ranks  # ranks have to agree on where they stop
        return guard.guarded(seeded(self._envs, seeds), self.args.env_id, stops_at_once)

    def make_network(self, envs: Any) -> Any:
        """The script's `make_network`, on the device. The first one is the model, and gets any `--load-model`."""
        network = self._script.make_network(self.args, envs).to(self.accelerator.device)
        if self._network is None:
            self._network, self._envs, self._shapes = network, self._envs or envs, _audit.shapes_of(network)
            self._as_made = plain_state.read({"network": network})
            if self._first_model:
                self.accelerator.notes += self._first_model.load_weights(network, self._envs)
        return network

    def _env_seeds(self) -> list[int]:
        """The seeds of this rank's games."""
        return distributed.share(seeding.derive(self.args.seed, self.args.num_envs, "training", self.count.global_step))

    def start(self, total_steps: int, **parts: Any) -> None:
        """Restore `parts` if there is a checkpoint, and open the logs. They are all that changes as the agent learns.

        A part is a tensor, an array, or an object with `state_dict` and `load_state_dict`.
        """
        if self.finished:
            raise _AlreadyFinished
        caller, state = sys._getframe(1), self._state or {}
        wrappers = statistics_in([self._envs, *caller.f_locals.values()])
        parts = _audit.network_first(parts, self._network, self._shapes) | wrappers
        self._total_steps, self._parts = total_steps, Parts(parts)
        checkpoints = Checkpoints(self._folder, self._parts, self.count, self.accelerator.device, self._as_made)
        self._look_over(caller)
        distributed.on_main(lambda: self._try_agent(checkpoints))
        checkpoints.restore(state)
        if self._first_model:
            self._first_model.load_reward_statistics(parts)
        self._checkpoints = checkpoints
        distributed.on_main(self._open_logs)
        step, episodes = self.count.global_step, self._folder.episodes
        self._metrics = checkpoints.metrics = _Metrics(step, total_steps, state.get("seconds", {}), episodes, self.logs)
        self._metrics.episodes = state.get("episodes", len(episodes))  # so that a report sees if rows were lost
        if self.logs:
            self._cleanup.callback(self._metrics.progress.close)
        self._state, self._folder.state, self._folder.episodes, self._is_training = None, None, [], True

    def _look_over(self, caller: FrameType) -> None:
        """The function that calls `start`, and then the one that holds the loop."""
        self._parts.follow(caller)
        if oversight := next(self._parts.oversights(caller, self._envs), None):
            raise UsageError(oversight)

    def _try_agent(self, checkpoints: Checkpoints) -> None:
        args = self.args
        with _audit.explaining(self._script):
            trial = _audit.Trial(self._script, args, self._parts.network, self._envs)
            trial.require_no_memory_in_the_network()
            trial.require_memory_to_be_passed()
            with suppress(Diverged):  # a network that cannot take made-up observations is not tried on them later
                trial.require_finite()
                checkpoints.trial = trial
        if args.save_model or args.eval_every or getattr(args, "save_every", 0) or self._folder.saved:
            from cleanrl_utils.run._results import Results

            self._results = Results(checkpoints, self._script)

    def _open_logs(self) -> None:
        folder, step = self._folder, self.count.global_step
        new_config, mirror = folder.new_config(str(self.accelerator), step), None
        if self.args.track:
            from cleanrl_utils.run._wandb import WandbMirror

            mirror = WandbMirror(self.args, new_config, folder.script)
            new_config["wandb_id"] = mirror.run.id  # a sweep's agent chooses its own
            self._cleanup.callback(lambda: mirror._finish(self.count.global_step, self._failed))
        self.say(f"Device: {self.accelerator}")
        self.say(f"Run folder: {self.path}")
        self.say(f"Curves: tensorboard --logdir {shlex.quote(str(self.path))}")
        for note in self.accelerator.notes:
            self.say(note)
        if step:
            self.say(f"Resuming at step {step:,}.")
        folder.begin(new_config, step)
        logs = tracking.Logs(self.path.absolute(), folder.event_sizes, step, mirror, folder.new_events)
        self.logs = self._cleanup.enter_context(closing(logs))
        logs._before_writing = self._follow_folder
        logs.hyperparameters(new_config["args"], step)
        logs.flush()
        if self._results:
            self._results.logs = logs
            self._results.rewind()

    def _follow_folder(self) -> None:
        self._folder.require_ours()
        if self.logs:
            self.logs.folder = self.path

    def checkpoint(self) -> None:
        """Call it at the top of the loop, from where training can go on. It saves when due, and stops on a signal."""
        if not self._has_looped:
            self._has_looped = True
            self._look_over(sys._getframe(1))
        if self._results:
            self._results.snapshot_if_due()
        self._checkpoints.mark()
        self.stop_if_asked()
        self._metrics.lap("other", self.count.global_step)

    def lap(self, phase: str) -> None:
        """Count the time since the previous lap towards `phase`.

        In a long iteration a signal stops the run here, back at the last `checkpoint`. Ranks have to agree on
        that, so they ask each other only after "learning".
        """
        self._metrics.lap(phase, self.count.global_step)
        self._checkpoints.laps += 1
        if self._checkpoints.copy and (phase == "learning" or not self._has_ranks):
            self.stop_if_asked()

    def stop_if_asked(self) -> None:
        """`checkpoint` and `lap` call this."""
        number = signals.received()
        if self._has_ranks:
            number = int(distributed.concatenate(np.array([number])).max())
        if number:
            self._save(self._checkpoints.copy or self._checkpoints.export())
            raise Stopped(number)

    def _save(self, state: dict[str, Any]) -> None:
        distributed.on_main(lambda: self._checkpoints.save(state))

    def _way_back(self) -> str:
        step = self._checkpoints and self._checkpoints.saved_step
        if step is None:
            return "There is no new checkpoint." if self._state else "There is no checkpoint yet."
        return f"The checkpoint is at step {step:,}; continue with {shlex.join(['--resume', str(self.path)])}"

    def log_episodes(self, infos: dict[str, Any]) -> None:
        """Record the episodes that a vector step finished."""
        self._vector_steps += 1
        self._checkpoints.complete_step()
        if self._vector_steps == 3:
            require(self._has_looped, "this run could not be stopped or saved; begin the loop with run.checkpoint()")
            require(self.count.global_step, "run.count.global_step stays at 0; add each vector step's steps to it")
        self._metrics.note_episodes(infos, self.count.global_step)

    def log(self, metrics: Mapping[str, float | torch.Tensor]) -> None:
        """Record `metrics`, the speed and where the time went. A loss that is not finite stops the run."""
        scalars = {}
        for tag, given in metrics.items():
            try:
                scalars[tag] = value = float(given.detach() if torch.is_tensor(given) else given)
            except (TypeError, ValueError, RuntimeError) as error:
                if getattr(given, "ndim", 1) == 0:  # a fault of the device, which shows at this read
                    raise
                raise UsageError(f"run.log takes single numbers, and {tag} is not one; use run.logs.writer") from error
            if tag.endswith("loss") and not math.isfinite(value):
                raise Diverged(f"{tag} is {value}")
        self._metrics.log(scalars, self.count.global_step)

    def evaluate_if_due(self) -> None:
        """Evaluate as `--eval-every` says, except at the last step, which `finish` evaluates."""
        step, every = self.count.global_step, self.is_main and self.args.eval_every
        if every and step // every > self._checkpoints.results["evaluated_step"] // every and step < self._total_steps:
            try:
                self._results.evaluate(None)
            except Stopped:
                pass  # `checkpoint` stops the run, with every rank, and the evaluation stays due
            except Exception:
                self._try_saving(lambda: self._checkpoints.export(exchange=False))  # the iteration is complete
                raise
            self._metrics.lap("evaluation", step)

    def finish(self) -> None:
        """Save the last checkpoint and the model, evaluate, write `summary.json` and upload."""
        state, self._is_training = self._checkpoints.export(), False
        self._games.close()
        if not self.logs:
            return
        self._metrics.progress.update(self.count.global_step)
        self._metrics.progress.finish()
        if self._results:
            self._results.snapshot_if_due()
        self._checkpoints.save(state)
        try:
            evaluation = self._results and self._results.conclude(state)
        except Stopped:
            self.say(f"Stopped before the final evaluation. {self._way_back()}")
            raise
        except EnvironmentFailed as error:
            raise RunError(f"in the final evaluation, {error}. {self._way_back()}") from error.__cause__
        self.logs.flush()
        seconds = self._metrics.seconds
        totals = {"wall_time": seconds.total(), "seconds": seconds, "logged_episodes": self._metrics.episodes}
        totals["finished_at"] = time.time()
        totals["training_return"] = self._metrics.progress.recent_return()
        if self.logs.mirror and totals["training_return"] is not None:
            self.logs.mirror.log({"training_return": totals["training_return"]}, self.count.global_step)
        files.write_json(
            self.path / layout.SUMMARY, config.plain_flags(self.count) | totals | {"evaluation": evaluation}
        )
        self.say(f"Finished {self.count.global_step:,} steps in {seconds.total():,.0f} s.")
        if self.args.upload_model:
            from cleanrl_utils import huggingface

            self.say(f"Uploaded: {huggingface.upload_run(self.path, public=getattr(self.args, 'public', False))}")
