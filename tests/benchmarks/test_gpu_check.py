"""The GPU check's own steps, on real games and a pretended GPU, and how it reports them."""

import contextlib
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu_check, gpu_steps, pretend_gpu, scripts, speed
from benchmarks.gpu_steps import NotJudged, Step
from cleanrl_utils.errors import UsageError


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
    with pretend_gpu.pretending(), pytest.raises(AssertionError, match="differ from eager"):
        gpu_steps.graphs(scripts.load("ppo_procgen"))


class Toy(gpu_check.Check):
    """Its steps are lines of Python."""

    def command(self, step):
        return [sys.executable, "-c", step.run]


def call(stages, seconds=1000, code="a", hardware="A machine"):
    check = Toy(Path("check.md").resolve(), stages, "cpu", hardware, code)
    check.run(list(filter(check.is_due, check.steps)), time.monotonic() + seconds, workers=2)
    return Path("check.md").read_text()


def test_no_failure_hides_another_step_and_only_what_was_judged_has_passed():
    steps = [
        Step("crash", "x", "import os; print('a | b', os.getcwd() + '/c'); os.kill(os.getpid(), 9)", 100),
        Step("hang", "x", "import time; time.sleep(100)", 0.2),
        Step("good", "x", "print('Finding: right'); print('a late warning')", 100),
        Step("short", "x", f"print('Finding: too few steps'); exit({gpu_steps.NOT_JUDGED})", 100),
        Step("eager", "x", "print('Finding: 9 (8 to 10)')", 100, "speed"),
        Step("defaults", "x", "print('Finding: from 1 to 2'); print('a late warning')", 100, "learning"),
    ]
    lines = call([steps]).splitlines()
    assert {"| crash | FAILED |", "| hang | OUT OF TIME |", "| good | passed |", "| short | not judged |"} < set(lines)
    assert {"| x | 9 (8 to 10) |", "| x | passed: from 1 to 2 |", "| x: crash | FAILED | a &#124; b c |"} < set(lines)
    assert lines[-1] == "1 FAILED, 1 OUT OF TIME, 2 passed, 1 not judged, 1 measured."


def test_a_call_keeps_to_its_time_and_its_order_and_the_next_goes_on():
    def step(name, limit, code=0):
        return [Step(name, "x", f"open({str(Path('ran').resolve())!r}, 'a').write({name!r}); exit({code})", limit)]

    stages = [step("a", 100), step("b", 100, code=1), step("c", 900), step("d", 100)]
    assert call(stages, 500).endswith("1 passed, 1 FAILED, 2 not run.\n") and Path("ran").read_text() == "ab"
    assert call(stages).endswith("3 passed, 1 FAILED.\n") and Path("ran").read_text() == "abcd"
    stages[1] = step("b", 100)
    assert "| a | passed † |\n| b | passed |" in call(stages, code="mended") and Path("ran").read_text() == "abcdb"
    with pytest.raises(UsageError, match="is from A machine; give another --out"):
        call(stages, hardware="Another")


def test_a_step_that_was_asked_for_again_and_not_reached_is_still_due():
    stages = [[Step("a", "x", "pass", 100)]]
    call(stages)
    check = Toy(Path("check.md").resolve(), stages, "cpu", "A machine", "a")
    assert not check.is_due(check.steps[0])
    check.run(check.steps, time.monotonic(), workers=1)
    assert Toy(Path("check.md").resolve(), stages, "cpu", "A machine", "a").is_due(check.steps[0])


def test_no_time_goes_on_a_step_that_needs_one_that_failed():
    report = call([[Step("a", "x", "exit(1)", 100)], [Step("b", "x", "pass", 100, needs="a")]])
    assert "| x: b | FAILED | it was not run, since a failed |" in report


def test_speed_comes_first_then_learning_and_every_step_fits_a_call():
    stages = gpu_steps.stages("cuda")
    steps = [step for stage in stages for step in stage]
    order = [step.table for step in steps if step.kind != "compiling"]
    assert [table for table, _ in itertools.groupby(order)][:2] == ["speed", "learning"] and "speed" not in order[28:]
    assert all(len(stage) == 1 for stage in stages if any(step.table == "speed" for step in stage))
    assert max(step.limit for step in steps) < gpu_check.SECONDS - 60 < 420
    assert {step.subject for step in steps if step.kind == "at the defaults"} == {
        f"{name}.py" for name in scripts.names()
    }
    assert len({step.name for step in steps}) == len(steps)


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
    monkeypatch.setattr(speed.measure, "matmul_rate", lambda device: 1e11)
    monkeypatch.setattr("sys.argv", ["speed", "--device", "cpu", "--out", "table.md"])
    with pytest.raises(SystemExit, match="True"):
        speed.main()
    table = Path("table.md").read_text()
    assert "DQN, onefile-rl | FAILED: out of memory" in table and "PPO, onefile-rl | 40 (40 to 40) | 4.00x" in table
    assert "PQN, onefile-rl | 40 (40 to 40) |  |" in table and "| 40 (40 to 40) | 1.00x our PPO |" in table
    assert "RAINBOW, onefile-rl | 40" in table and "DER, onefile-rl | 40" in table
