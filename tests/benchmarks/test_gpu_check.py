"""The GPU check's own steps, on real games and a pretended GPU, and how it reports them."""

import time
from pathlib import Path

import pytest

from benchmarks import gpu_check, gpu_steps, pretend_gpu, scripts, speed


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


def test_no_failure_hides_another_step():
    report = gpu_check.Report(Path("check.md").resolve(), "A machine.")
    report.run("crash", ["-c", "import os; print('a | b'); os.kill(os.getpid(), 9)"], time.monotonic() + 100)
    report.run("hang", ["-c", "import time; time.sleep(100)"], time.monotonic() + 0.2)
    report.run("good", ["-c", "print('Finding: right'); print('a late warning')"], time.monotonic() + 100)
    rows = [line.strip("| ").split(" | ") for line in Path("check.md").read_text().splitlines()[4:]]
    assert [row[:2] + row[3:] for row in rows] == [
        ["crash", "FAILED", "a &#124; b"],
        ["hang", "OUT OF TIME"],
        ["good", "passed", "right"],
    ]
    assert report.failures == ["crash", "hang"]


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
