"""No fault of an environment or a folder loses a run's work. These use commands, scripts and documented files."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    EVERY_SCRIPT,
    SCRIPTS,
    assert_steps_never_go_back,
    contents,
    cue_games,
    episodes,
    finish,
    same,
    start,
    state,
    summary,
    train,
    updates,
    wait_until,
    weights,
    words,
)

from cleanrl_utils.envs import guard
from cleanrl_utils.errors import RunError, Stopped
from cleanrl_utils.system import signals

SIMULATOR = """
import os, pathlib, subprocess, time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Sim(CartPoleEnv):
    def __init__(self, **options):
        super().__init__()
        self.steps = 0
        self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def step(self, action):
        self.steps += 1
        if self.steps == 20 and os.environ.get("AT_STEP_20"):
            pathlib.Path("waiting").touch()
            exec(os.environ["AT_STEP_20"])
        self.child.stdin.write(b"x")
        assert self.child.stdout.read(1) == b"x"
        return super().step(action)

    def close(self):
        self.child.stdin.write(b"x")
        self.child.kill()

gym.register("Sim-v0", entry_point=Sim)
"""


@pytest.mark.parametrize(
    ("number", "wait"),
    [
        (signal.SIGINT, "self.child.wait()"),  # C1: the signal ends the simulator too
        (signal.SIGTERM, "self.child.wait()"),
        (signal.SIGTERM, "while True:\n try: time.sleep(1000)\n except Exception: pass"),  # C3: it hangs
        (signal.SIGINT, "time.sleep(1000)"),
    ],
)
def test_c1_c3_a_signal_inside_a_step_leaves_a_checkpoint(number, wait):
    Path("sim.py").write_text(SIMULATOR)
    process = start(*words("ppo_gym", env_id="sim:Sim-v0", run_dir="run"), AT_STEP_20=wait)
    wait_until(Path("waiting").exists, process)
    for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(number)
    said = finish(process, 128 + number)
    assert "Traceback" not in said and "checkpoint is at step 64; continue with --resume run" in said
    assert state("run")["counters"] == {"global_step": 64, "gradient_steps": 4}


class Faulty(gym.vector.VectorWrapper):
    """Calls `fault` in the step that would take the run past `after` steps, with that step's results."""

    def __init__(self, envs, after, fault):
        super().__init__(envs)
        self.left, self.fault = after // envs.num_envs, fault

    def step(self, actions):
        results, self.left = list(self.env.step(actions)), self.left - 1
        if self.left == -1:
            self.fault(results)
        return tuple(results)


def with_fault(monkeypatch, algorithm, after, fault, in_evaluation=False):
    def make_envs(args, seeds, video_name=None):
        envs = plain(args, seeds)
        return Faulty(envs, after, fault) if (len(seeds) == args.num_envs) != in_evaluation else envs

    plain = SCRIPTS[algorithm].make_envs if algorithm == "ppo_gym" else cue_games(algorithm)
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", make_envs)


def throw(error):
    def fault(results):
        raise error

    return fault


@EVERY_SCRIPT
@pytest.mark.parametrize("how", ["raises", "is interrupted"])
def test_c2_every_script_saves_its_last_sound_state_and_goes_on_from_it(algorithm, how, monkeypatch):
    fault = throw(KeyError("x")) if how == "raises" else lambda _: os.kill(os.getpid(), signal.SIGTERM)
    with_fault(monkeypatch, algorithm, 100, fault)
    step = 100 if hasattr(SCRIPTS[algorithm].Args, "buffer_size") else 96
    cause = rf"environment \S+ failed in step \(KeyError.* checkpoint is at step {step}; continue with --resume run"
    with pytest.raises(RunError, match=cause) if how == "raises" else pytest.raises(Stopped):
        train(algorithm, total_timesteps=128)
    assert state("run")["counters"]["global_step"] == step
    result = summary(train(algorithm, total_timesteps=128))
    assert (result["global_step"], result["gradient_steps"]) == (128, updates(algorithm, 128))
    assert result["logged_episodes"] == len(episodes("run"))
    assert_steps_never_go_back("run")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (throw(SystemExit()), "failed in step .SystemExit"),
        (throw(OSError(errno.EIO, "the robot is off")), "failed in step .OSError.*the robot is off"),
        (lambda results: results[0].fill(np.nan), "gave an observation with NaN"),
        (lambda results: results[1].fill(np.inf), "gave a reward that is not finite"),
    ],
)
@pytest.mark.parametrize("num_steps", [8, 2])
def test_c2_the_state_is_that_of_the_last_whole_iteration(fault, cause, num_steps, monkeypatch):
    flags = dict(num_steps=num_steps, anneal_lr=False)
    sound = weights(train("ppo_gym", "sound", **flags, total_timesteps=64))
    with_fault(monkeypatch, "ppo_gym", 68, fault)
    with pytest.raises(RunError, match=f"^the environment CartPole-v1 {cause}.* step 64;"):
        train("ppo_gym", **flags)
    assert same(weights("run"), sound)


@pytest.mark.parametrize(("flags", "step"), [({"eval_every": 64}, 64), ({"save_model": True}, 96)])
def test_c2_a_nan_in_an_evaluation_does_not_cost_the_training(flags, step, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match=f"reward that is not finite.* step {step};"):
        with_fault(patch, "ppo_gym", 4, lambda results: results[1].fill(np.nan), in_evaluation=True)
        train("ppo_gym", **flags)
    assert state("run")["counters"] == {"global_step": step, "gradient_steps": updates("ppo_gym", step)}
    assert summary(train("ppo_gym", **flags))["evaluation"]["mean_return"] > 0


def test_a_fault_in_an_on_policy_script_keeps_its_last_whole_iteration(monkeypatch):
    gae, calls = SCRIPTS["ppo_gym"].gae, iter([1, 1, 0])
    monkeypatch.setattr(SCRIPTS["ppo_gym"], "gae", lambda *inputs: gae(*inputs) * (1 // next(calls)))
    with pytest.raises(ZeroDivisionError, match="checkpoint is at step 64"):
        train("ppo_gym")
    assert state("run")["counters"] == {"global_step": 64, "gradient_steps": 4}


@pytest.mark.parametrize("successor", [True, False])
def test_c4_c5_a_run_whose_folder_is_gone_stops_and_writes_nothing(successor, monkeypatch):
    theirs, steps = contents(train("ppo_gym", "other", seed=2, save_model=True)), []

    def replace(_):
        shutil.rmtree("run")
        if successor:
            shutil.copytree("other", "run")

    with_fault(monkeypatch, "ppo_gym", 40, replace)
    monkeypatch.setattr(SCRIPTS["ppo_gym"], "explained_variance", lambda *inputs: steps.append(1) or 0)
    with pytest.raises(RunError, match="run has been deleted or replaced"):
        train("ppo_gym", total_timesteps=3200, save_model=True)
    assert len(steps) == 2
    if successor:
        assert contents("run") == {Path("run", *path.parts[1:]): content for path, content in theirs.items()}
    else:
        assert not Path("run").exists()


@pytest.mark.parametrize("name", [".lock", "checkpoint"])
def test_c5_what_is_deleted_inside_the_folder_is_written_again(name, monkeypatch):
    with_fault(monkeypatch, "rainbow", 14, lambda _: os.system(f"rm -r run/{name}"))
    for steps in (8, 32, 40):
        assert summary(train("rainbow", total_timesteps=steps, checkpoint_minutes=1e-9))["global_step"] == steps


@pytest.mark.parametrize(("code", "minutes"), [(errno.EROFS, 0), (errno.ENOSPC, 1e-9)])
def test_c5_a_checkpoint_that_fails_is_tried_again(code, minutes, monkeypatch):
    failures, replace = [OSError(code, "not now")], os.replace

    def failing(source, target):
        if Path(target).name == "state.pt" and failures:
            raise failures.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    run = train("ppo_gym", checkpoint_minutes=minutes)
    assert not failures and summary(run)["global_step"] == state(run)["counters"]["global_step"] == 96


def test_c6_the_network_never_takes_a_large_rollout_whole():
    sizes = []

    def note(module, inputs):
        sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        train("ppo_gym", num_envs=64, num_steps=64, total_timesteps=4096, num_minibatches=4)
    assert max(sizes) == 1024


def test_c6_a_resume_does_not_hold_every_episode():
    path = train("ppo_gym", total_timesteps=32) / "episodes.csv"
    path.write_text("global_step,return,length,wall_time\n" + "32,7.0,1,0.001\n" * 400_000)
    saved = state("run") | {"episodes": 400_000}
    saved["log_sizes"][path.name] = path.stat().st_size
    torch.save(saved, "run/checkpoint/state.pt")
    with path.open("a") as file:
        file.write("40,1000.0,1,0.002\n4")  # as a kill leaves it
    tracemalloc.start()
    result = summary(train("ppo_gym", total_timesteps=64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    returns = [score for _, score, _ in episodes("run")]
    assert peak < 20e6 and result["logged_episodes"] == len(returns) and max(returns) < 1000
    assert result["training_return"] == pytest.approx(np.mean(returns[-100:]))


def test_a_signal_at_any_line_around_a_step_stops_the_run_cleanly():
    """The handler is called at each line in turn, which a real signal would hit only by chance."""
    for lines in range(1, 60):
        envs = guard.guarded(SimpleNamespace(reset=None, step=lambda: (0, 0)), "x")
        countdown = itertools.count(lines, -1)

        def trace(frame, event, _, countdown=countdown):
            if event == "line" and next(countdown) == 1:
                signal.getsignal(signal.SIGTERM)(signal.SIGTERM, frame)
            return trace

        with signals.deferred(), pytest.raises(Stopped):
            sys.settrace(trace)
            try:
                while True:
                    envs.step()
            finally:
                sys.settrace(None)
