"""The GPU check's own steps, on real environments and a mock GPU, and how it reports them."""

import contextlib
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu_check, gpu_steps, measure, pretend_gpu, scripts, speed
from benchmarks.gpu_steps import NotJudged, Step
from cleanrl_utils.errors import UsageError


@pytest.fixture(autouse=True)
def briefer(monkeypatch):
    smaller = {"num_envs": 2, "total_timesteps": 128, "learning_starts": 48, "buffer_size": 96}
    monkeypatch.setattr(scripts, "BRIEF", scripts.BRIEF | smaller)


@pytest.mark.parametrize(
    ("name", "step"),
    [(name, "graphs") for name in scripts.names()]
    + [
        ("rainbow_atari", "frames_on_the_host"),
        ("ppo_procgen_lstm", "frames_on_the_host"),
        ("ppo_procgen", "one_rank"),
    ],
)
def test_the_cuda_path_ends_with_eager_mode_s_weights(name, step, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with pretend_gpu.pretending() as counts:
        assert getattr(gpu_steps, step)(scripts.load(name)).endswith("the weights equal eager mode's")
    assert counts["launches"] > 50 or step == "one_rank"


def test_a_graph_that_computes_something_else_fails_the_check(monkeypatch):
    monkeypatch.setattr(pretend_gpu.FrozenGraph, "replay", lambda graph: None)
    with pretend_gpu.pretending(), pytest.raises(AssertionError, match="other results than its graph"):
        gpu_steps.graphs(scripts.load("ppo_procgen"))


class Toy(gpu_check.Check):
    """Its steps are lines of Python."""

    def command(self, step):
        return [sys.executable, "-c", step.run]


def call(stages, seconds=1000, hardware="A machine", forget=None):
    check = Toy(Path("check.md").resolve(), stages, "cpu", hardware)
    if forget:
        check.forget(forget)
    check.run(time.monotonic() + seconds, workers=2)
    return Path("check.md").read_text()


def test_no_failure_hides_another_step_and_only_what_was_judged_has_passed():
    steps = [
        Step("crash", "import os; print('a | b', os.getcwd() + '/c'); os.kill(os.getpid(), 9)", 100),
        Step("hang", "import time; time.sleep(100)", 0.2),
        Step("good", "print('Finding: right'); print('a late warning')", 100),
        Step("short", f"print('Finding: too few steps'); exit({gpu_steps.NOT_JUDGED})", 100),
        Step("speed", "print('Finding: 9 (8 to 10)')", 100, is_timing=True),
    ]
    assert call([steps]).splitlines()[4:] == [
        "| crash | FAILED | a &#124; b c |",
        "| hang | OUT OF TIME |  |",
        "| good | passed | right |",
        "| short | not judged | too few steps |",
        "| speed | measured | 9 (8 to 10) |",
        "",
        "1 FAILED, 1 OUT OF TIME, 1 passed, 1 not judged, 1 measured.",
    ]


def test_a_call_keeps_to_its_time_and_its_order_and_the_next_goes_on():
    def step(name, limit, code=0):
        return [Step(name, f"open({str(Path('ran').resolve())!r}, 'a').write({name!r}); exit({code})", limit)]

    stages = [step("a", 100), step("b", 100, code=1), step("c", 900), step("d", 100)]
    assert call(stages, 500).endswith("1 passed, 1 FAILED, 2 not run.\n") and Path("ran").read_text() == "ab"
    assert call(stages).endswith("3 passed, 1 FAILED.\n") and Path("ran").read_text() == "abcd"
    stages[1] = step("b", 100)
    assert call(stages, 0, forget="FAILED").endswith("3 passed, 1 not run.\n")
    assert call(stages).endswith("4 passed.\n") and Path("ran").read_text() == "abcdb"
    with pytest.raises(UsageError, match="is from A machine; give another --out"):
        call(stages, hardware="Another")


def test_what_is_timed_runs_alone_and_every_step_fits_a_call():
    stages = gpu_steps.stages("cuda")
    steps = [step for stage in stages for step in stage]
    assert all(len(stage) == 1 for stage in stages if any(step.is_timing for step in stage))
    assert max(step.limit for step in steps) < gpu_check.SECONDS - 60 < 420
    assert len({step.name for step in steps}) == len(steps)
    assert {f"{name}.py: learning at the defaults" for name in scripts.names()} < {step.name for step in steps}


def test_a_full_buffer_comes_back_on_the_device():
    with pretend_gpu.pretending():
        assert gpu_steps.full_buffer(6000, pretend_gpu.DEVICE).endswith("right after a resume")


@pytest.mark.parametrize(
    ("episodes", "gain", "is_long", "outcome"),
    [(500, 2, False, None), (500, 0, False, NotJudged), (500, 0, True, AssertionError), (50, 9, False, NotJudged)],
)
def test_learning_passes_only_on_a_clear_rise(episodes, gain, is_long, outcome):
    scores = np.random.default_rng(0).normal(np.linspace(0, gain, episodes)).tolist()
    with pytest.raises(outcome) if outcome else contextlib.nullcontext():
        assert gpu_steps.judge_learning(scores, "Pong", is_long).startswith("Pong, from 0.")


@pytest.mark.parametrize(("algorithm", "steps"), [("dqn", 1000 + 2000), ("pqn", 8 * 1024), ("ppo", 6 * 16384)])
def test_graphs_are_timed_once_their_update_has_had_128_calls(algorithm, steps):
    assert speed.workload(algorithm, "cuda").past_the_checks().warm_until == steps


def test_a_failing_contender_leaves_the_other_rows(monkeypatch):
    def run(contender, work, device):
        if work.algorithm == "dqn" and not contender.is_peer:
            raise RuntimeError("a traceback\nout of memory")
        contender.rates, contender.start_ups = [10 if contender.is_peer else 40], [1]

    monkeypatch.setattr(speed.Contender, "run", run)
    monkeypatch.setattr("sys.argv", ["speed", "--device", "cpu", "--out", "table.md"])
    with pytest.raises(SystemExit, match="True"):
        speed.main()
    table = Path("table.md").read_text()
    assert "| dqn | onefile-rl | FAILED: out of memory |" in table
    assert "| ppo | Stable-Baselines3 | 10 (10 to 10) | 4.00x |" in table and "| der | onefile-rl | 40" in table


def test_a_slow_rate_keeps_its_decimals():
    assert measure.spread([0.104, 0.09, 0.12]) == "0.10 (0.09 to 0.12)"
    assert measure.spread([1200.4, 900, 1500]) == "1,200 (900 to 1,500)"
