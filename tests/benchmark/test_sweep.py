import contextlib
import csv
import os
import shlex
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import submitit
from helpers import contents, environment, episodes, finish, python, start, state, summary, wait_until, words

from cleanrl_utils import benchmark
from cleanrl_utils.benchmark import jobs as launching
from cleanrl_utils.errors import UsageError
from cleanrl_utils.report.__main__ import main as report
from cleanrl_utils.storage import sweeps


@pytest.mark.usefixtures("relayed")
def test_a_sweep_is_interrupted_completed_and_reported():
    command = shlex.join(["python", *words("ppo", total_timesteps=640, num_envs=2, num_steps=16, network="cnn_small")])
    sweep = ["-m", "cleanrl_utils.benchmark", "--env-ids", "starpilot", "nonesuch", "--command", command]
    sweep += ["--num-seeds", 1, "--start-seed", 7, "--workers", 2, "--out", "a study", "--no-check"]
    run = Path("a study/starpilot__seed7")
    process = start(*sweep)
    wait_until((run / "episodes.csv").exists, process)
    process.send_signal(signal.SIGINT)
    assert "same command continues" in finish(process, 130)
    assert state(run)["counters"]["global_step"] < 640
    report(["a study"])
    assert "Unfinished: a study/starpilot" in Path("reports/report.md").read_text()

    output = python(*sweep, code=1)
    assert "1 failed:\n  nonesuch__seed7" in output and "not in the Procgen suite" in output
    assert (summary(run)["global_step"], summary(run)["gradient_steps"]) == (640, 40)
    before = contents(run)
    sweep.remove("nonesuch")
    assert "already finished: 1 of 1." in python(*sweep) and contents(run) == before

    report(["a study", "--last-steps", "640"])
    assert "Missing: a study/nonesuch" in Path("reports/report.md").read_text()
    (row,) = csv.DictReader(Path("reports/scores.csv").read_text().splitlines())
    returns = [score for _, score, _ in episodes(run)]
    assert float(row["training"]) == pytest.approx(sum(returns) / len(returns))


def test_a_worker_writes_each_line_whole(monkeypatch):
    writes = []
    monkeypatch.setattr("sys.stdout.write", writes.append)
    benchmark.sweep(["--env-ids", "Pong", "--num-seeds", "2", "--workers", "2", "--command", "true"])
    lines = [text for text in writes if text.startswith(("started", "finished"))]
    assert len(lines) == 4 and all(line.endswith("\n") for line in lines)


@pytest.mark.parametrize(("suite", "games"), [("atari-5", 5), ("atari-57", 57), ("atari-100k", 26), ("procgen-16", 16)])
def test_no_workers_only_prints(suite, games, capsys):
    benchmark.sweep(["--env_ids", suite, "--command", "python x.py --exp-name 'a; b'", "--workers", "0", "--out", "o"])
    lines = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len({tuple(line) for line in lines}) == 3 * games and not Path("o").exists()
    game = lines[-1][5]
    assert lines[-1] == [
        "python",
        "x.py",
        "--exp-name",
        "a; b",
        "--env-id",
        game,
        "--seed",
        "3",
        "--run-dir",
        f"o/{game}__seed3",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--command", "python x.py --seed=1"], "must not set --seed"),
        (["--command", "python 'x.py"], "quotes"),
        (["--command", "nonesuch x.py"], "no program"),
        (["--command", "python x.py", "--num-seeds", "0"], "--num-seeds"),
        (["--command", "python x.py", "--num-seeds", "10000000"], "at most 100,000"),
        (["--command", "python x.py", "--slurm-total-cpus", "8"], "as --slurm-cpus"),
        (["--command", "python x.py", "--slurm-template-path=t"], "use --slurm"),
        (["--command", "python x.py", "--slurm-ntasks", "2"], "put torchrun in --command"),
        (["--command", "python x.py", "--auto-tag"], "WANDB_TAGS"),
        (["--command", "python x.py"], "there is no file x.py"),
        (["--command", "python x.py", "--grid", "gae"], "FLAG=VALUE,VALUE"),
        (["--command", "python x.py", "--grid", "gae=true,", "false"], "with no spaces"),
        (["--command", "python x.py", "--grid", "seed=1,2"], "cannot vary --seed"),
        (["--command", "python x.py", "--grid", "a-b=1", "a_b=2"], "--a-b is set twice"),
        (["--command", "python x.py", "--grid", "a=1,1"], "would share the folder"),
        (["--command", "python x.py --no-gae", "--grid", "gae=true"], "--gae is set twice"),
        (["--command", "python x.py", "--grid", *(f"a{i}=1,2" for i in range(60))], "shorten --grid"),
        ([], "--command"),
    ],
)
def test_bad_sweeps_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        benchmark.sweep(["--env-ids", "Pong", *flags])
    assert not Path("runs").exists()


def test_seeds_can_be_listed(capsys):
    words = ["--env-ids", "Pong", "--command", "python x.py", "--workers", "0", "--seeds", "7", "2", "7"]
    benchmark.sweep(words)
    assert [line.split()[5] for line in capsys.readouterr().out.splitlines()] == ["7", "2"]
    for more in (["-1"], ["--num-seeds", "2"]):
        with pytest.raises(UsageError, match="--seeds"):
            benchmark.sweep(words + more)


def test_cleanrl_s_flags_that_have_a_meaning_here_work():
    flags = ["--slurm-gpus-per-task", "2", "--slurm-ntasks", "1", "--auto-tag", "False"]
    assert benchmark.parse(["--env-ids", "Pong", "--command", "x", *flags]).slurm_gpus == 2


def test_the_runs_of_a_killed_sweep_are_named_as_running_and_waited_for():
    Path("wait.py").write_text(
        "import os, time\nopen('started', 'w')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    sweep = ["-m", "cleanrl_utils.benchmark", "--env-ids", "Pong", "--num-seeds", 1, "--command", "python wait.py"]
    first = start(*sweep)
    try:
        wait_until(Path("started").exists, first)
        first.kill()
        second = start(*sweep, fresh=True)
        said = next(line for line in second.stdout if "Pong__seed1" in line)
    finally:
        Path("go").touch()
    assert "Pong__seed1 is still running" in said and "FAILED" not in finish(second)


def divide(monkeypatch, workers, listed_cores, usable_cores, gpus, command=()):
    monkeypatch.setattr(launching.machine, "core_ids", lambda: list(range(listed_cores)))
    monkeypatch.setattr(launching.machine, "cores", lambda: usable_cores)
    return launching.divide_machine(workers, gpus, command)


def test_ranks_share_a_worker_s_cores_and_the_user_s_threads_win(monkeypatch):
    torchrun = ["torchrun", "--nproc-per-node", "4", "x.py"]
    assert divide(monkeypatch, 1, 16, 16, [], torchrun)[0].variables == {}
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert divide(monkeypatch, 1, 16, 16, [], torchrun)[0].variables["OMP_NUM_THREADS"] == "4"


def test_workers_share_cores_and_gpus(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    shares = divide(monkeypatch, 3, 8, 8, ["4", "6"])
    assert [cores for _, cores in shares] == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables, _ in shares] == ["4", "6", "4"]
    assert [variables["ONEFILE_RL_GPU_WORKERS"] for variables, _ in shares] == ["2", "1", "2"]
    shares = divide(monkeypatch, 2, 64, 4, ["0", "1", "2", "3"])
    assert [(v["OMP_NUM_THREADS"], v["CUDA_VISIBLE_DEVICES"]) for v, _ in shares] == [("2", "0,2"), ("2", "1,3")]


def test_submitit_checkpoints_requeues_and_names_failures(monkeypatch):
    for name in ("PYTHONPATH", "PATH"):
        monkeypatch.setenv(name, environment()[name])
    command = shlex.join(["python", *words("ppo_gym", total_timesteps=4800)])
    flags = ["--env-ids", "CartPole-v1", "nonesuch", "--command", command, "--num-seeds", "1", "--slurm-gpus", "0"]
    args = benchmark.parse([*flags, "--slurm-wait", "--out", "100%j"])
    good, bad = jobs = benchmark.plan(args)
    benchmark.write_manifest(jobs, args.out)

    def preempt():
        """Warn the task and its child, as Slurm does, once the run has started."""
        deadline = time.monotonic() + 200
        while not (good.run_dir / "episodes.csv").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # the failing run may have ended
                if "CartPole-v1" in child.cmdline():
                    child.send_signal(signal.SIGUSR2)
                    os.kill(child.ppid(), signal.SIGUSR2)

    class Local(submitit.AutoExecutor):
        def __init__(self, folder, cluster, **options):
            assert "%" not in str(folder)  # which Slurm would fill in
            super().__init__(folder, "local")

        def map_array(self, *inputs):
            handles.extend(super().map_array(*inputs))
            return handles

    handles = []
    monkeypatch.setattr(submitit, "AutoExecutor", Local)
    monkeypatch.setattr(sweeps, "slurm_queue", lambda: {one.job_id: "RUNNING" for one in handles if not one.done()})
    monkeypatch.setattr(launching, "SLURM_POLL_SECONDS", 0.1)
    threading.Thread(target=preempt, daemon=True).start()
    assert launching.run_on_slurm(jobs, args) == [bad]
    assert good.log.path.read_text().count("$ python") == 2 and "Stopped." in good.log.path.read_text()
    assert good.is_done() and summary(good.run_dir)["gradient_steps"] == 300
