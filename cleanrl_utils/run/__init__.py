"""One training run's bookkeeping. The script owns the loop, and calls in.

`Run` joins these, none of which knows `Run`:

- `RunFolder` owns the folder, and `start.claim` decides whether the run is new, resumed or already finished.
- `Parts` copies and restores the agent's state, and `Checkpoints` decides when to save it.
- `Metrics` measures episodes and time, and `Logs` writes them.
- `Results` makes models, snapshots and evaluations, in a run that asks for them.

Under torchrun every rank makes the same calls, and only rank 0 writes.
"""

import errno
import inspect
import math
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from cleanrl_utils import config, contract, distributed, seeding
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.envs import guard, seeded
from cleanrl_utils.errors import Diverged, EnvironmentFailed, RunError, Stopped, UsageError
from cleanrl_utils.run import start, trials
from cleanrl_utils.run.checkpoints import Checkpoints
from cleanrl_utils.run.logs import Logs
from cleanrl_utils.run.metrics import Metrics
from cleanrl_utils.run.parts import Parts
from cleanrl_utils.storage import checkpoint, layout
from cleanrl_utils.storage.run_folder import RunFolder
from cleanrl_utils.system import console, signals

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


class _AlreadyFinished(BaseException):
    """Leaves the `with` block, so that a script needs no line of its own about a finished run."""


def _caller() -> Any:
    """The frame of the script's function that called a method of `Run`."""
    return inspect.currentframe().f_back.f_back  # type: ignore[union-attr]


class Run:
    """Use as `with Run(args, "name", globals(), accelerator) as run`; `contract.py` says what those globals hold.

    `count` has `global_step` and the script's other `counters`, and is restored on a resume.
    """

    def __init__(
        self,
        args: Any,
        algorithm: str,
        script: Mapping[str, Any],
        accelerator: Accelerator,
        counters: Sequence[str] = (),
    ) -> None:
        self._script = contract.checked_script(script)
        start.check_flags(args)
        self.args = replace(args, save_model=args.save_model or args.upload_model)
        self.algorithm, self.accelerator = algorithm, accelerator
        self.count = SimpleNamespace(**dict.fromkeys(["global_step", *counters], 0))
        self.parts = Parts()
        self._is_main, self._is_alone = distributed.rank() == 0, distributed.is_alone()
        self._code = start.Code(Path(self._script.__file__).resolve(), args.env_id)
        self._folder = RunFolder(console.path(args.run_dir or "runs"))
        minutes = args.checkpoint_minutes if self._is_main else 0
        self._checkpoints = Checkpoints(self.count, minutes, self._export, self._write)
        self._open_envs = ExitStack()
        self._envs: Any = None
        self.logs: Logs | None = None  # on rank 0, from `start` on
        self._results: Any = None  # on rank 0, if the run saves or evaluates models
        self._fine_tuning: Any = None  # in a new run with --load-model

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`; empty before the run has finished, and on the other ranks."""
        return (layout.read_summary(self.path) if self._is_main else None) or {}

    def _say(self, message: str) -> None:
        if self._is_main:
            console.say(message)

    # Setting up. Nothing in the folder changes until `start` has found no fault.

    def __enter__(self) -> Self:
        args, device = self.args, self.accelerator.device
        with ExitStack() as stack:
            stack.enter_context(console.forgiving())
            stack.enter_context(signals.deferred())
            stack.enter_context(distributed.connected(device))
            stack.enter_context(self._folder)
            stack.enter_context(suppress(_AlreadyFinished))
            self._folder.path, self._name, self._is_finished, self._saved = distributed.on_main(
                lambda: start.claim(self._folder, args, self.algorithm, self._code)
            )
            if self._saved:
                vars(self.count).update(self._saved["counters"])
                self._checkpoints.saved_step = self.count.global_step
            elif args.load_model and not self._is_finished:
                from cleanrl_utils.run.fine_tuning import FineTuning

                self._fine_tuning = FineTuning(self._script, args, self.algorithm)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.accelerator.threads)
            stack.enter_context(seeding.seeded(args.seed, device))
            stack.enter_context(self._explaining_failures())
            stack.enter_context(self._open_envs)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._cleanup.__exit__(*error)

    def make_envs(self) -> Any:
        """This rank's environments, from the script's `make_envs`. Their first `reset` is seeded, anew on a resume."""
        if self._is_finished:
            raise _AlreadyFinished
        args = self.args
        seeds = distributed.share(seeding.derive(args.seed, args.num_envs, "training", self.count.global_step))
        video_name = self._name if args.capture_video and self._is_main else None

        def make() -> Any:
            with seeding.kept(self.accelerator.device):  # a first import may draw: JAX's does, which EnvPool loads
                return guard.closing(self._script.make_envs(args, seeds, video_name), self._open_envs)

        envs = make()
        trials.check_envs(envs, len(seeds))
        if not self._saved and trials.may_learn(envs):
            from cleanrl_utils.run import wrapper_probe

            self._open_envs.close()  # an environment may allow only one instance at a time
            signals.interruptible(wrapper_probe.require_fixed_observations, lambda: self._script.make_envs(args, [0]))
            envs = make()
        # Ranks have to agree on where they stop, so with several a signal waits for the step to end.
        self._envs = guard.guarded(seeded(envs, seeds), args.env_id, stops_at_once=self._is_alone)
        return self._envs

    def make_network(self, envs: Any) -> Any:
        """The script's `make_network`, on the device. The first one is the model, and gets any `--load-model`."""
        network = self._script.make_network(self.args, envs).to(self.accelerator.device)
        if self.parts.choose_model(network):
            self._envs = self._envs or envs
            if self._fine_tuning:
                self.accelerator.notes += self._fine_tuning.load_weights(network, self._envs)
        return network

    def start(self, total_steps: int, **parts: Any) -> None:
        """Restore `parts` if there is a checkpoint, and open the logs. They are all that changes as the agent learns.

        A part is a tensor, an array, or an object with `state_dict` and `load_state_dict`.
        """
        if self._is_finished:
            raise _AlreadyFinished
        self._cleanup.callback(self.parts.forget_variables)
        self.parts.declare(parts, _caller(), self._envs)
        distributed.on_main(self._try_agent)
        self._restore()
        self._total_steps = total_steps
        self._metrics = Metrics(self.count.global_step, self._saved.get("seconds", {}))
        with seeding.kept(self.accelerator.device):  # as in `make_envs`, for wandb and what it imports
            distributed.on_main(self._open_logs)
        self._saved = {}  # it is a second copy of the agent
        # On the way out, last in is first: save, close the environments (which completes videos), close the logs.
        self._cleanup.enter_context(self._open_envs)
        self._cleanup.enter_context(self._checkpoints.saving_on_the_way_out(self._way_back))

    def _try_agent(self) -> None:
        """Find now what would fail at the first evaluation, hours later."""
        args = self.args
        self.parts.check_outputs = trials.check_policy(self._script, args, self.parts.network, self._envs)
        if args.save_model or args.eval_every or getattr(args, "save_every", 0) or self._folder.config:
            from cleanrl_utils.run.results import Results

            self._results = Results(self._script, args, self._folder, self.parts, self.count, self._saved)

    def _restore(self) -> None:
        saved, ranks, device = self._saved, distributed.size(), self.accelerator.device
        self._store = checkpoint.Checkpoint(self.path / layout.CHECKPOINT)
        if saved:
            self._store.load(saved, self.parts.now())
            self.parts.restore_attributes(saved)
        elif self._fine_tuning:
            self._fine_tuning.load_reward_statistics(self.parts.now())
        if saved and len(saved["random"]) == ranks:
            seeding.set_states(saved["random"][distributed.rank()], device)
        elif saved or ranks > 1:  # the ranks began with the same weights, and must now draw apart
            seeds = seeding.derive(self.args.seed, ranks, "rank", self.count.global_step)
            seeding.seed_everything(seeds[distributed.rank()], device)

    def _open_logs(self) -> None:
        folder, step, mirror = self._folder, self.count.global_step, None
        episodes = folder.episodes_before(self._saved)
        origin = self._fine_tuning.origin() if self._fine_tuning else folder.config.get("origin")
        record = start.describe(self.args, self.algorithm, self._code, folder, str(self.accelerator), step, origin)
        if self.args.track:
            from cleanrl_utils.run.wandb_mirror import WandbMirror

            mirror = self._cleanup.enter_context(WandbMirror(self.args, record, self._code.sources))
            record["wandb_id"] = mirror.run.id  # a sweep's agent chooses its own
        self._say(f"Device: {self.accelerator}")
        self._say(f"Run folder: {self.path}")
        self._say(f"Curves: tensorboard --logdir {shlex.quote(str(self.path))}")
        for note in self.accelerator.notes:
            self._say(note)
        if step:
            self._say(f"Resuming at step {step:,}.")

        event_files = folder.begin(record, self._saved, episodes)
        folder.keep_code(self._code.sources, step)
        self.logs = self._cleanup.enter_context(closing(Logs(folder.checked_path, event_files, step, mirror)))
        self.logs.hyperparameters(record["args"], step)
        self._cleanup.enter_context(
            self._metrics.writing_to(self.logs, self._total_steps, episodes.logged, episodes.rows)
        )
        if self._results:
            self._results.begin(self.logs, self._code.sources[self._code.script.name])

    # The loop's calls.

    def checkpoint(self) -> None:
        """Call it at the top of the loop, from where training can go on. It saves when due, and stops on a signal."""
        if not self._checkpoints.has_marked:  # the loop may be in another function than the call of `start`
            self.parts.follow(_caller(), self._envs)
            self.evaluate_if_due()  # one that a stop or a fault cut short
        if self._results:
            self._results.snapshot_if_due()
        self._checkpoints.mark()
        self._stop_if_asked()
        self._metrics.lap("other", self.count.global_step)

    def lap(self, phase: str) -> None:
        """Count the time since the previous lap towards `phase`.

        In a long iteration a signal stops the run here, back at the last `checkpoint`. Ranks have to agree on
        that, so they ask each other only after "learning".
        """
        self._metrics.lap(phase, self.count.global_step)
        if self._checkpoints.copy and (self._is_alone or phase == "learning"):
            self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        number = signals.received()
        if not self._is_alone:
            number = int(distributed.concatenate(np.array([number])).max())
        if number:
            raise Stopped(number)

    def log_episodes(self, infos: dict[str, Any]) -> None:
        """Record the episodes that a vector step finished. It also tells `Checkpoints` that the step is complete."""
        self._checkpoints.complete_step()
        self._metrics.note_episodes(infos, self.count.global_step)

    def log(self, metrics: Mapping[str, float | torch.Tensor]) -> None:
        """Record `metrics`, the speed and where the time went. A loss that is not finite stops the run."""
        scalars = {}
        for tag, value in metrics.items():
            scalars[tag] = float(value.detach() if torch.is_tensor(value) else value)
            if tag.endswith("loss") and not math.isfinite(scalars[tag]):
                raise Diverged(f"{tag} is {scalars[tag]}")
        self._metrics.log(scalars, self.count.global_step)

    def evaluate_if_due(self) -> None:
        """Evaluate as `--eval-every` says, except at the last step, which `finish` evaluates."""
        if self._results and self._results.is_evaluation_due() and self.count.global_step < self._total_steps:
            self._results.snapshot_if_due()  # first, since a fault in the evaluation saves this step
            try:
                self._results.evaluate()
            except Stopped:
                pass  # `checkpoint` stops the run, with every rank, and the evaluation stays due
            except Exception:
                self._checkpoints.keep_finished_iteration()
                raise
            self._metrics.lap("evaluation", self.count.global_step)

    def finish(self) -> None:
        """Save the last checkpoint and the model, evaluate, write `summary.json` and upload."""
        state = self._export(together=True)
        self._checkpoints.is_training = False
        if not self.logs:
            return
        self._metrics.end_progress(self.count.global_step)
        results, evaluation = self._results, None
        if results:
            results.snapshot_if_due()
        self._checkpoints.save(state)
        self._open_envs.close()
        if results:
            evaluation = results.conclude(lambda: self._checkpoints.save(state | self._export_results(), again=True))
        summary = config.plain_flags(self.count) | self._metrics.summary()
        summary |= {"finished_at": time.time(), "evaluation": evaluation}
        if self.logs.mirror and summary["training_return"] is not None:  # for a wandb sweep to optimise
            self.logs.mirror.log({"training_return": summary["training_return"]}, self.count.global_step)
        self.logs.flush()
        self._folder.write_summary(summary)
        self._say(f"Finished {self.count.global_step:,} steps in {summary['wall_time']:,.0f} s.")
        if self.args.upload_model:
            from cleanrl_utils import huggingface

            self._say(f"Uploaded: {huggingface.upload_run(self.path, public=getattr(self.args, 'public', False))}")

    # Checkpoints. `Checkpoints` says when; these say what is in one, and where it goes.

    def _export(self, together: bool) -> dict[str, Any]:
        """A copy of all that `state.pt` holds. If not `together`, other ranks get new random streams on a resume."""
        random_states = [seeding.get_states(self.accelerator.device)]
        if together or distributed.size() == 1:
            self._metrics.write_episodes()
            random_states = distributed.gather(random_states[0])
            self.parts.require_equal_on_all_ranks()
        progress = {"counters": dict(vars(self.count)), "random": random_states}
        return self.parts.export() | progress | self._metrics.export() | self._export_results()

    def _export_results(self) -> dict[str, Any]:
        sizes = {"log_sizes": self.logs.sizes() if self.logs else {}}
        return sizes | (self._results.state if self._results else {})

    def _write(self, state: dict[str, Any]) -> None:
        assert self.logs
        self.parts.require_finite(state["parts"])
        self.logs.sync()  # episodes are results, so a checkpoint must not get ahead of them
        self._store.folder = self._folder.checked_path() / layout.CHECKPOINT
        self._store.save(state)
        self._folder.note(checkpoint=True)

    # Ending early.

    def _way_back(self) -> str:
        if (step := self._checkpoints.saved_step) is None:
            return "There is no checkpoint yet."
        return f"The checkpoint is at step {step:,}; continue with {shlex.join(['--resume', str(self.path)])}"

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Add to a failure what has been saved, and how to go on."""
        try:
            try:
                yield
            except Stopped:
                if self._results and self.logs:
                    self._results.write_waiting()
                self._say(f"Stopped. {self._way_back()}")
                raise
        except Diverged as error:
            step = self._checkpoints.saved_step
            kept = "" if step is None else f" The checkpoint from step {step:,} is kept."
            raise RunError(f"training diverged by step {self.count.global_step:,}: {error}.{kept}") from None
        except EnvironmentFailed as error:
            raise RunError(f"{error}. {self._way_back()}") from error.__cause__
        except (Stopped, UsageError, RunError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and self._is_about_the_folder(error):
                raise RunError(f"cannot write to {self.path}: {error}. {self._way_back()}") from None
            if console.is_out_of_memory(error):
                error.add_note(self.accelerator.if_out_of_memory)
            if self._checkpoints.saved_step is not None:
                error.add_note(self._way_back())
            raise

    def _is_about_the_folder(self, error: OSError) -> bool:
        return error.errno in _DISK_ERRORS or self.path.absolute() in Path(error.filename or "").absolute().parents
