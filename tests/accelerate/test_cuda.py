"""The CUDA path through the real loops: on a GPU if there is one, and otherwise on a mock."""

import contextlib
import gc
import itertools

import numpy as np
import pytest
import torch
from copies import edited
from helpers import SCRIPTS, cue_games, same, scalars, state, train, weights
from test_replay import check_against_naive

import rainbow_atari
from benchmarks import pretend_gpu
from cleanrl_utils import seeding
from cleanrl_utils.accelerate.cuda_graphs import Graphed
from cleanrl_utils.accelerate.gpu import HOST, set_arithmetic
from cleanrl_utils.accelerate.recurrence import unfuse_if_edited
from cleanrl_utils.ring import FrameRing
from cleanrl_utils.run import Run

ON_GPU = {"cuda": True, "precision": "fp32"}


@pytest.fixture
def gpu():
    threads = torch.get_num_threads()
    with contextlib.nullcontext() if torch.cuda.is_available() else pretend_gpu.pretending():
        yield torch.device("cuda", 0) if torch.cuda.is_available() else pretend_gpu.DEVICE
    torch.set_num_threads(threads)


def traffic(algorithm, monkeypatch, **flags):
    """The uploads, launches and waits between each two vector steps."""
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    steps, log_episodes = [], Run.log_episodes
    with pretend_gpu.pretending() as counts:

        def note(run, infos):
            steps.append((counts["uploads"], counts["launches"], counts["waits"]))
            counts.clear()
            log_episodes(run, infos)

        monkeypatch.setattr(Run, "log_episodes", note)
        train(algorithm, cuda=True, **flags)
    return steps


@pytest.mark.parametrize(("graphs", "train_frequency"), [(True, 8), (True, 2), (False, 2)])
def test_a_dqn_step_is_two_uploads_two_launches_and_one_wait(graphs, train_frequency, monkeypatch):
    flags = dict(num_envs=8, total_timesteps=480, learning_starts=80, start_e=0, end_e=0, log_every=10**6, batch_size=2)
    steps = traffic("dqn", monkeypatch, cuda_graphs=graphs, train_frequency=train_frequency, **flags)
    assert set(steps[43:]) == {(2, 2 * graphs, 1)}  # past the checks of the 32nd calls


def test_a_rainbow_step_waits_once_for_its_actions_and_its_priorities(monkeypatch):
    flags = dict(num_envs=8, total_timesteps=480, log_every=10**6, batch_size=2)
    assert set(traffic("rainbow", monkeypatch, cuda_graphs=True, **flags)[43:]) == {(2, 2, 1)}


def test_bbf_s_graph_follows_its_schedules_and_goes_on_through_a_reset(gpu, monkeypatch, capsys):
    monkeypatch.setattr(SCRIPTS["bbf"], "make_envs", cue_games("bbf"))
    flags = ON_GPU | dict(learning_starts=20, reset_every=60, cooldown_steps=50, log_every=10)
    graphed, eager = (train("bbf", f"run{on}", **flags, cuda_graphs=on) for on in (True, False))
    assert "without its CUDA graph" not in capsys.readouterr().out
    assert [n for _, n in scalars(graphed)["charts/n_step"]][4:8] == [3, 3, 7, 5]
    torch.testing.assert_close(weights(graphed), weights(eager), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("algorithm", "uploads"), [("ppo", 1), ("pqn", 1), ("ppo_lstm", 2)])
def test_a_rollout_s_step_is_its_uploads_one_launch_and_one_wait(algorithm, uploads, monkeypatch):
    steps = traffic(algorithm, monkeypatch, cuda_graphs=True, num_envs=2, num_steps=30, total_timesteps=60)
    assert set(steps[17:]) == {(uploads, 1, 1)}


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [("dqn", dict(double_q=True, huber_loss=True, n_step=3, tau=0.5)), ("ppo", dict(pool_head=True, target_kl=1.0))]
    + [("rainbow", flags) for flags in (dict(augment=True, max_grad_norm=1), dict(noisy=False, distributional=False))],
)
def test_the_scripts_own_options_keep_their_graphs(algorithm, flags, gpu, monkeypatch, capsys):
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    graphed, eager = (train(algorithm, f"run{on}", **ON_GPU, **flags, cuda_graphs=on) for on in (True, False))
    assert "without its CUDA graph" not in capsys.readouterr().out
    torch.testing.assert_close(weights(graphed), weights(eager), atol=1e-6, rtol=0)


def test_rainbow_s_graph_draws_new_noise_for_every_update(gpu, capsys):
    script = edited(
        "rainbow", ("            run.log_episodes(infos)\n", "...            note(q_network, target_network)\n")
    )
    seen, script.make_envs = [], cue_games("rainbow")
    script.note = lambda *networks: seen.extend(x.value_head[0].noise.cpu().numpy().tobytes() for x in networks)
    script.run(**ON_GPU, cuda_graphs=True, train_frequency=2)
    assert len(set(seen[-60::2])) == len(set(seen[-59::2])) == 30
    assert "without its CUDA graph" not in capsys.readouterr().out


def test_rainbow_s_graph_draws_new_noise_for_every_game_and_step(gpu, monkeypatch, capsys):
    actions, add = [], rainbow_atari.ReplayBuffer.add
    monkeypatch.setattr(rainbow_atari.ReplayBuffer, "add", lambda *a: (actions.append(a[1][:2]), add(*a))[1])
    train("rainbow", **ON_GPU, cuda_graphs=True, learning_starts=1000, noisy_std=5)
    actions = torch.tensor(list(map(list, actions[20:])))
    assert (actions[:, 0] == actions[:, 1]).float().mean() < 0.7 and (actions[2:] == actions[:-2]).float().mean() < 0.7
    assert "without its CUDA graph" not in capsys.readouterr().out


def test_pqn_s_optimiser_is_capturable_only_under_graphs_and_anneals_either_way(gpu, monkeypatch):
    monkeypatch.setattr(SCRIPTS["pqn"], "make_envs", cue_games("pqn"))
    for graphs, steps in ((False, 96), (True, 192), (False, 288)):  # each resumes the one before
        run = train("pqn", **ON_GPU, cuda_graphs=graphs, total_timesteps=steps)
        (group,) = state(run)["parts"]["optimizer"]["param_groups"]
        assert (group["capturable"], torch.is_tensor(group["lr"])) == (graphs, graphs)
        assert float(group["lr"]) == pytest.approx(2.5e-4 * 16 / steps)


LOOP, LOSS = "            run.checkpoint()\n", "                optimizer.zero_grad()\n"
FROZEN = {
    "a float that anneals": (
        [
            ("        count, losses = run.count, {}\n", "...        weight = 1.0\n"),
            (LOOP, "...            weight = min(1.0, 120 / (count.global_step + 1))\n"),
            (LOSS, "                loss = loss + weight * q_values\n..."),
        ],
        "`weight`, which has changed",
    ),
    "a branch on the step": (
        [(LOSS, "                if count.global_step > 130:\n                    loss = loss + q_values\n...")],
        "global_step`, which has changed",
    ),
    "a random number from the host": (
        [(LOSS, "                loss = loss + np.random.random() * q_values\n...")],
        "draws random numbers on the host",
    ),
    "a value read on the host": (
        [(LOSS, "                loss = loss / max(1e-3, loss.item())\n...")],
        "not permitted when stream is capturing",
    ),
    "a scheduler": (
        [(LOOP, '...            optimizer.param_groups[0]["lr"] = 1e-4 if count.global_step < 130 else 1e-3\n')],
        "optimizer.param_groups[0][lr]`, which has changed",
    ),
}


@pytest.mark.parametrize("edit", FROZEN)
def test_an_edit_that_a_graph_would_freeze_is_named_and_trains_as_without(edit, gpu, capsys):
    edits, cause = FROZEN[edit]
    script = edited("dqn", *edits)
    script.make_envs = cue_games("dqn")
    graphed, eager = (weights(script.run(f"run{flag}", **ON_GPU, cuda_graphs=flag)) for flag in (True, False))
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "without its CUDA graph" in line)
    assert "`update`" in warning and cause in warning
    torch.testing.assert_close(graphed, eager, atol=1e-6, rtol=0)


def test_a_change_that_only_the_results_show_is_found_at_the_next_check(gpu, capsys):
    scale = np.ones(1)
    times = Graphed(lambda x: x * float(scale[0]), gpu)
    results = []
    for call in range(1, 21):
        scale[0] = 1 if call < 12 else 2
        results.append(times(np.ones((), np.float32)).item())
    assert results[:11] == [1] * 11 and results[15:] == [2] * 5
    assert "frozen a value" in times.cause and "may have used the old one" in capsys.readouterr().out


def test_a_check_that_runs_out_of_memory_gives_the_graph_up_and_loses_no_call(gpu):
    total, calls = torch.zeros((), device=gpu), itertools.count(1)

    def add(x):
        total.add_(x)
        if next(calls) == 6:  # after four to warm up, and the capture
            raise torch.OutOfMemoryError("CUDA out of memory")
        return total * 1

    graphed = Graphed(add, gpu)
    assert [graphed(np.array(i, np.float32)).item() for i in range(1, 7)] == [1, 3, 6, 10, 15, 21]
    assert "out of memory" in graphed.cause


class Learner:
    def __init__(self, device):
        self.weight, self.average = torch.ones(2, device=device, requires_grad=True), torch.zeros(2, device=device)

    def accumulates(self, x):
        (self.weight * x).sum().backward()

    def changes_its_argument(self, x):
        self.average.add_(x.mul_(2))

    def replaces_a_tensor(self, x):
        self.average = 0.5 * self.average + x

    def replaces_its_data(self, x):
        self.average.data = 0.5 * self.average + x


@pytest.mark.parametrize("clear_every", [3, 99])
@pytest.mark.parametrize("method", ["accumulates", "changes_its_argument", "replaces_a_tensor", "replaces_its_data"])
def test_a_captured_method_has_the_effects_of_the_plain_one(method, clear_every, gpu):
    results = []
    for wrap in (lambda function: Graphed(function, gpu), lambda function: function):
        learner, seen = Learner(gpu), []
        function = wrap(getattr(learner, method))
        for call in range(1, 11):
            function(x := torch.full((2,), float(call), device=gpu))
            seen.append([x, learner.average.clone(), learner.weight.grad is not None and learner.weight.grad.clone()])
            if call % clear_every == 0:
                learner.weight.grad = None
        results.append(seen)
    torch.testing.assert_close(*results)


def test_a_capture_that_runs_out_of_memory_goes_on_eagerly(gpu, capsys):
    def double(x):
        if not gc.isenabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 2 * x

    graphed = Graphed(double, gpu)
    assert [graphed(np.array(i, np.float32)).item() for i in range(6)] == [0, 2, 4, 6, 8, 10]
    assert "without its CUDA graph: it failed when it was tried (CUDA out of" in capsys.readouterr().out


def test_nothing_is_compiled_during_a_capture_of_columns(gpu, monkeypatch):
    """SAC's batch is columns of one tensor, and a graph's copies of them are dense."""
    compiled_in_capture = []

    def backend(graph, _inputs):
        compiled_in_capture.append(not gc.isenabled())
        return graph.forward

    monkeypatch.setattr(torch.compiler, "set_stance", contextlib.nullcontext)  # or the mock would hide it
    monkeypatch.setattr(pretend_gpu.FrozenGraph, "ignore_compile_internals", classmethod(lambda cls: True))
    graphed = Graphed(torch.compile(lambda x: 2 * x, backend=backend, dynamic=False), gpu)
    for i in range(6):
        assert graphed(torch.full((3, 2), float(i), device=gpu)[:, 0]).tolist() == [2 * i] * 3
    assert compiled_in_capture == [False, False] and not graphed.cause


def test_every_call_of_a_graph_counts_once_and_draws_anew(gpu):
    total = torch.zeros((), device=gpu)
    add = Graphed(lambda x: (total.add_(x) * 1, torch.rand((), device=gpu)), gpu)
    sums, draws = zip(*(add(torch.tensor(float(i), device=gpu)) for i in range(1, 11)), strict=True)
    assert list(map(float, sums)) == [1, 3, 6, 10, 15, 21, 28, 36, 45, 55] and not add.cause
    assert len(set(map(float, draws))) == 10


@pytest.mark.parametrize("seed", range(3))
def test_replay_on_the_gpu_matches_a_naive_buffer(seed, gpu):
    check_against_naive(seed, gpu)


def test_frames_go_to_the_host_when_another_run_takes_the_memory_first(gpu, monkeypatch, capsys):
    assert FrameRing(10, (2, 2), gpu).device == gpu

    def refuse(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "zeros", refuse)
    assert FrameRing(10, (2, 2), gpu).device == HOST and "host memory" in capsys.readouterr().out


@pytest.mark.parametrize(("workers", "fits"), [(3, True), (4, False)])
def test_a_sweep_s_worker_keeps_its_frames_to_its_share_of_the_gpu(workers, fits, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8e9, 8e9))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setenv("ONEFILE_RL_GPU_WORKERS", str(workers))
    assert FrameRing(10, (2, 2), gpu).device == (gpu if fits else HOST)


@pytest.mark.parametrize("share_of_firsts", [0, 0.02, 0.5, 1])
def test_the_fused_lstm_has_the_loop_s_results_and_gradients(share_of_firsts, gpu):
    set_arithmetic("fp32", deterministic=True)
    torch.manual_seed(0)
    cell, results = SCRIPTS["ppo_lstm"].LSTM(12, 16, layer_norm=False).to(gpu), []
    cell.bias.data.normal_()
    x, memory = (torch.randn(shape, device=gpu, requires_grad=True) for shape in ((3, 256, 12), (3, 2, 16)))
    firsts = torch.rand(3, 256, device=gpu) < share_of_firsts
    for cell.fused in (True, False):
        outputs, last = cell(x, firsts, memory)
        loss = outputs.sin().mean() + last.square().mean()
        results.append([outputs, last, *torch.autograd.grad(loss, [x, memory, *cell.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert not results[0][3][firsts[:, 0]].any()  # nothing at all reaches a memory that was cleared


CELL, UNROLL = "        c = f.sigmoid() * c +", "            c, h = self.step(drive, c * keeps[t], h * keeps[t])\n"
CELL_EDITS = {
    "none": [],
    "a forget bias": [(CELL, "        c = (f + 1).sigmoid() * c +")],
    "a clamp that acts late": [(CELL, "        c = f.sigmoid() * c.clamp(-50, 50) +")],
    "a truncated gradient": [(UNROLL, UNROLL.replace("h * keeps", "h.detach() * keeps"))],
    "a gradient cut after some steps": [
        (UNROLL, "            c, h = (c.detach(), h.detach()) if t == 7 else (c, h)\n...")
    ],
    "another argument": [
        ("def forward(self, x: Tensor, firsts: Tensor, memory: Tensor)", "def forward(self, x, firsts, memory, scale)"),
        ("firsts.unflatten(0, by_game), memory)", "firsts.unflatten(0, by_game), memory, 2)"),
    ],
    "a first memory that is learned, from zeros": [
        (UNROLL, UNROLL.replace("c * keeps[t]", "c * keeps[t] + self.first * (1 - keeps[t])")),
        ("        norm = nn.", "        self.first = nn.Parameter(torch.zeros(size))\n..."),
    ],
}


@pytest.mark.parametrize("edit", CELL_EDITS)
def test_an_edited_cell_is_never_replaced_by_cudnn_s(edit, gpu, capsys):
    script = edited("ppo_lstm", *CELL_EDITS[edit])
    script.make_envs = cue_games("ppo_lstm")
    calls, fused = itertools.count(), script.fused_lstm
    # A mock would keep the arguments, and so the trial's autograd nodes, whose stream spoils a real capture.
    script.fused_lstm = lambda *inputs: (next(calls), fused(*inputs))[1]
    script.run(**ON_GPU, network="flat", cuda_graphs=True)
    said = capsys.readouterr().out
    assert said.count("a step at a time") == (edit != "none") and "without its CUDA graph" not in said
    assert (next(calls) <= 1) == (edit != "none")  # in the trial


def test_trying_the_fused_lstm_leaves_no_trace(gpu):
    cell = SCRIPTS["ppo_lstm"].LSTM(6, 4, layer_norm=False)
    cell.input_norm = torch.nn.Sequential(torch.nn.BatchNorm1d(5), torch.nn.Dropout())
    cell.to(gpu).fused, before = True, seeding.get_states(gpu)
    unfuse_if_edited(cell, 5)
    assert cell.fused and not cell.input_norm[0].running_mean.any() and cell.bias.grad is None
    assert same(seeding.get_states(gpu), before)


def test_a_capture_that_fails_loses_no_call(gpu):
    """Last, in case a real capture that fails spoils the process."""
    total = torch.zeros((), device=gpu)

    def add(x):
        total.add_(x)
        if not gc.isenabled():  # as it is during a capture, and only then
            total.item()
        return total + 0 * torch.rand((), device=gpu)

    graphed = Graphed(add, gpu)
    assert [graphed(np.array(i, np.float32)).item() for i in range(1, 8)] == [1, 3, 6, 10, 15, 21, 28]
    assert "failed when it was tried" in graphed.cause and gc.isenabled()
