"""When a run is saved: every so many minutes, and on the way out after a signal or a fault."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from cleanrl_utils import distributed
from cleanrl_utils.errors import Diverged, EnvironmentFailed, RunError, Stopped, UsageError, require
from cleanrl_utils.storage import checkpoint
from cleanrl_utils.system.console import say

State = dict[str, Any]  # the content of `state.pt`
RETRY_SECONDS = (0.25, 0.5, 1)


class Checkpoints:
    """Training can go on only from the top of its loop, where the script calls `run.checkpoint()`: a *mark*.

    So a run that ends early saves one of two states:

    - Where an iteration has many vector steps, as in PPO, a `copy` is taken at each mark, and that is saved.
    - Where it has one, as in DQN, the live state is saved. That is sound at a mark and inside `envs.step`, but
      not after an exception in the script, which may have come in the middle of an update.

    `export(together)` copies the state, with an exchange among the ranks if `together`. `write` stores it.
    """

    def __init__(
        self, count: SimpleNamespace, minutes: float, export: Callable[[bool], State], write: Callable[[State], None]
    ) -> None:
        self._count, self._export, self._write = count, export, write
        self._interval = minutes * 60
        self._due = 0.0  # the time of the next periodic save
        self._completed_step = 0
        self.saved_step: int | None = None
        self.copy: State | None = None
        self.is_training, self.has_marked = False, False
        self._can_copy = True
        self._vector_steps = 0  # since the last mark

    def mark(self) -> None:
        if self._count.global_step < self._completed_step:
            raise RunError("run.count.global_step went back; start the loop from its value, which a resume restores")
        self.copy = None
        has_long_iterations = self._vector_steps > 1 or not self.has_marked  # at first, the export shows any ring
        if self._can_copy and has_long_iterations:
            state = self._export(True)
            self._can_copy = not checkpoint.rings_in(state["parts"])  # a ring goes on changing, and is too large
            self.copy = state if self._can_copy else None
        self.has_marked, self._vector_steps, self._completed_step = True, 0, self._count.global_step
        if self._interval and time.monotonic() >= self._due:
            try:
                self._save_once(self.copy or self._export(False))
                self._due = time.monotonic() + self._interval
            except OSError as error:
                say(f"warning: cannot write a checkpoint ({error.strerror}); the next try is within a minute.")
                self._due = time.monotonic() + min(60, self._interval)

    def keep_finished_iteration(self) -> None:
        """After a fault between iterations, save the state as it is now. Nothing changes it from here on."""
        self.copy = self._export(False)

    def complete_step(self) -> None:
        """The environments have returned from a step, and the script has counted it."""
        self._vector_steps += 1
        self._completed_step = self._count.global_step
        if self._vector_steps == 3:
            require(self.has_marked, "this run could not be stopped or saved; begin the loop with run.checkpoint()")
            require(self._completed_step, "run.count.global_step stays at 0; add each vector step's steps to it")

    def save(self, state: State, again: bool = False) -> None:
        """For a run's last checkpoint, which has no later chance. A network disk can fail for a moment.

        A step that is already saved is saved `again` only on request.
        """
        for seconds in RETRY_SECONDS:
            try:
                return self._save_once(state, again)
            except OSError:
                time.sleep(seconds)
        self._save_once(state, again)

    def _save_once(self, state: State, again: bool = False) -> None:
        step = state["counters"]["global_step"]
        if again or step != self.saved_step:
            self._write(state)
            self.saved_step = step

    def _sound_state(self, together: bool) -> State:
        if self.copy:
            return self.copy
        state = self._export(together)
        # The script may have counted a step that never ended. Its updates did happen, so the other counters stay.
        state["counters"]["global_step"] = self._completed_step
        return state

    @contextmanager
    def saving_on_the_way_out(self, way_back: Callable[[], str]) -> Iterator[None]:
        """Around the training loop. `run.finish()` ends `is_training`, and saves for itself."""
        self.is_training, self._completed_step = True, self._count.global_step
        self._due = time.monotonic() + self._interval
        try:
            yield
        except (Diverged, UsageError):  # the previous checkpoint is worth more than this state
            raise
        except Stopped:  # which all ranks raise at the same place
            if self.is_training:
                state = self._sound_state(together=True)
                distributed.on_main(lambda: self.save(state))
            raise
        except Exception as error:
            if self.is_training and distributed.rank() == 0 and (self.copy or isinstance(error, EnvironmentFailed)):
                with suppress(Exception):  # the first fault is the one to report
                    self.save(self._sound_state(together=False))
            raise
        if self.is_training:
            state = self._export(True)
            distributed.on_main(lambda: self.save(state))
            raise RunError(f"train ended without run.finish(). {way_back()}")
