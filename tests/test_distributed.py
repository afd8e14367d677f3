"""Two gloo ranks on loopback, started by torchrun."""

import signal
import socket
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from copies import edited
from helpers import (
    ROOT,
    episodes,
    finish,
    network,
    python,
    random_batch,
    same,
    start,
    state,
    summary,
    train,
    wait_until,
    weights,
    words,
)

import ppo_procgen
from cleanrl_utils import distributed

# Each rank takes its half of one minibatch through the real `update`, then trains for real.
WORKER = """
import os, sys, torch, numpy as np, ppo_procgen as ppo
from cleanrl_utils import distributed
from cleanrl_utils.accelerate import Accelerator
from cleanrl_utils.run import Run
rank, saved, updates = distributed.rank(), {"episodes": []}, []
capture, finish, log_episodes = Accelerator.capture, Run.finish, Run.log_episodes
Accelerator.capture = lambda self, function: (updates.append(function), capture(self, function))[1]
def spy_on_episodes(run, infos):
    saved["episodes"] += sys.modules["cleanrl_utils.envs"].finished_episodes(infos)
    log_episodes(run, infos)
def spy_on_finish(run):
    agent = run.parts.now()["agent"]
    saved["weights"] = {name: value.clone() for name, value in agent.state_dict().items()}
    saved["scaler"] = {name: float(value) for name, value in run.parts.now()["reward_scaler"].state_dict().items()}
    saved["draw"] = torch.rand(1).item()
    finish(run)
    updates[1](ppo.Batch(*(tensor.chunk(2)[rank] for tensor in torch.load("batch.pt"))))
    saved["gradient"] = torch.cat([parameter.grad.flatten() for parameter in agent.parameters()])
    saved["scaled"] = ppo.RewardScaler(2, 0.5)(np.array([[1.0, 2], [3, 6]][rank]), np.zeros(2, bool)).tolist()
    torch.save(saved, f"rank{rank}.pt")
make_envs = ppo.make_envs
ppo.make_envs = lambda *a: (saved.setdefault("seeds", a[1]), make_envs(*a))[1]
Run.finish, Run.log_episodes = spy_on_finish, spy_on_episodes
ppo.main()
"""


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return start("-m", "torch.distributed.run", *options, *arguments, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.usefixtures("relayed")
def test_two_ranks_train_one_agent():
    torch.manual_seed(0)
    batch = random_batch("ppo", 16)
    torch.save(list(batch), "batch.pt")
    Path("worker.py").write_text(WORKER)
    flags = dict(total_timesteps=640, num_steps=40, update_epochs=2, target_kl=1e-12, max_grad_norm=1e9)
    finish(torchrun("worker.py", *words("ppo", **flags)[1:]))
    (run,) = Path("runs").iterdir()
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert same(first["weights"], second["weights"]) and first["scaler"] == second["scaler"]
    assert first["scaler"]["count"] == pytest.approx(640, abs=0.01)
    assert len({*first["seeds"], *second["seeds"]}) == 4 and first["draw"] != second["draw"]
    assert (summary(run)["global_step"], summary(run)["gradient_steps"]) == (640, 4 * 2)  # both stopped on KL
    assert first["episodes"] and second["episodes"]
    assert sorted(row[1:] for row in episodes(run)) == sorted(first["episodes"] + second["episodes"])
    np.testing.assert_allclose(first["scaled"] + second["scaled"], [1, 2, 3, 6] / np.std([1, 2, 3, 6]), rtol=1e-3)

    agent = network("ppo")
    agent.load_state_dict(first["weights"])
    whole = batch._replace(advantages=ppo_procgen.normalize(batch.advantages))
    ppo_procgen.ppo_loss(agent, whole, torch.tensor(0.2), ppo_procgen.Args())["loss"].backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in agent.parameters()])
    assert torch.equal(first["gradient"], second["gradient"])
    assert (first["gradient"] - expected).norm() < 1e-4 * expected.norm()


# A whole iteration of the recurrent script, with the actions that a hash of the frame picks, on any number of ranks.
RECURRENT = """
import torch, ppo_procgen_lstm as ppo
def sample_actions(agent, obs, firsts, memory):
    with torch.no_grad():
        log_probs, values, memory = agent(obs, firsts, memory)
    actions = obs.flatten(1).sum(1) % 15
    return actions, log_probs.gather(1, actions[:, None])[:, 0], values, memory
ppo.sample_actions = sample_actions
ppo.main()
"""


@pytest.mark.usefixtures("relayed")
def test_two_ranks_make_the_recurrent_updates_of_one():
    Path("worker.py").write_text(RECURRENT)
    flags = dict(network="cnn", layer_norm=True, num_steps=40, total_timesteps=320, num_minibatches=1, update_epochs=2)
    flags |= dict(env_id="bossfight", save_every=160)
    two = torchrun("worker.py", *words("ppo_lstm", **flags, run_dir="two")[1:])
    python("worker.py", *words("ppo_lstm", **flags, run_dir="one")[1:])
    finish(two)
    torch.manual_seed(1)
    first = network("ppo_lstm", network="cnn", layer_norm=True, lstm_size=16).state_dict()
    assert sorted(episodes("two")) == sorted(episodes("one")) != [] and len(list(Path("two/snapshots").iterdir())) == 2
    for name, tensor in weights("one").items():
        assert (weights("two")[name] - tensor).norm() < 0.02 * (tensor - first[name]).norm(), name


@pytest.mark.usefixtures("relayed")
def test_a_signal_to_one_rank_stops_both_and_they_resume():
    command = words("ppo", total_timesteps=480, network="cnn_small", run_dir="run", checkpoint_minutes=1e-9)
    process = torchrun(*command)
    wait_until(lambda: Path("run/checkpoint/state.pt").exists() and state("run")["counters"]["global_step"], process)
    workers = psutil.Process(process.pid).children()
    next(worker for worker in workers if worker.environ().get("RANK") == "1").send_signal(signal.SIGUSR1)
    assert finish(process, code=1).count("continue with --resume run") == 1
    stopped = state("run")
    assert 0 < stopped["counters"]["global_step"] < 480 and not same(*stopped["random"])

    assert "Resuming at step" in finish(
        torchrun(ROOT / "ppo_procgen.py", "--resume", "run", "--checkpoint-minutes", "0")
    )
    assert (summary("run")["global_step"], summary("run")["gradient_steps"]) == (480, 30)
    assert episodes("run") == sorted(episodes("run"), key=lambda row: row[0])


@pytest.mark.usefixtures("relayed")
def test_ranks_share_their_observation_statistics():
    flags = dict(total_timesteps=32, num_minibatches=1, run_dir="two")
    hook = "            observations.update_statistics(agent, batch.obs)\n"
    edited("ppo_gym", (hook, '...            torch.save(batch.obs, f"rank{distributed.rank()}.pt")\n'))
    finish(torchrun("my_idea.py", *words("ppo_gym", **flags)[1:]))
    seen, saved = torch.cat([torch.load(f"rank{rank}.pt") for rank in (0, 1)]), weights("two")
    found = [saved[f"input.norm.{name}"] for name in ("mean", "std", "count")]
    torch.testing.assert_close(found, [seen.mean(0), seen.std(0, correction=0), torch.tensor(32)])


def test_a_rank_that_fails_alone_ends_the_job():
    edited("ppo", ("            steps = []\n", "...            1 / (1 - distributed.rank())\n"))
    assert "ZeroDivisionError" in finish(torchrun("my_idea.py", *words("ppo")[1:]), code=1)


def test_ranks_exchange_nothing_during_a_rollout(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "RANK": "0"}
    for name, value in (variables | {"WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    counts, exchange = [], mock.Mock(return_value=False)
    monkeypatch.setattr(distributed, "is_alone", exchange)  # every exchange asks it first
    monkeypatch.setattr("cleanrl_utils.run.metrics.WRITE_SECONDS", 1e9)  # a lone rank also writes by the clock
    for steps in (8, 16):
        exchange.reset_mock()
        train("ppo", f"run{steps}", num_steps=steps, total_timesteps=8 * steps, checkpoint_minutes=0)
        counts.append(exchange.call_count)
    assert counts[0] == counts[1] > 10
