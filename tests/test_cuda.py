"""Each fast mode against eager mode, through the real training loops on a GPU."""

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, cue_games, episodes, same, scalars, summary, train, weights
from test_replay import check_against_naive

from cleanrl_utils import accelerate
from cleanrl_utils.accelerate.cuda_graphs import Graphed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# 230 updates, 15 target updates and a buffer that wraps; 60 updates with a changing learning rate and clip range.
LONG = {
    "dqn": dict(total_timesteps=1000, buffer_size=200, batch_size=32, num_envs=8, target_network_frequency=60),
    "ppo": dict(total_timesteps=1920, num_envs=16, update_epochs=2, anneal_lr=True, anneal_clip=True),
}
BOTH = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])


@pytest.fixture(autouse=True)
def toy_games(monkeypatch):
    for algorithm, script in SCRIPTS.items():
        monkeypatch.setattr(script, "make_envs", cue_games(algorithm))


def on_gpu(algorithm, folder, **flags):
    return train(algorithm, folder, **LONG[algorithm] | {"cuda": True, "precision": "fp32"} | flags)


@BOTH
def test_graphs_match_eager(algorithm):
    eager, graphed = on_gpu(algorithm, "eager"), on_gpu(algorithm, "graphed", cuda_graphs=True)
    assert summary(eager)["gradient_steps"] == summary(graphed)["gradient_steps"] >= 60
    assert episodes(eager) == episodes(graphed)
    torch.testing.assert_close(weights(graphed), weights(eager), atol=1e-5, rtol=1e-3)
    for tag in ("charts/epsilon", "charts/learning_rate"):
        assert scalars(eager).get(tag) == scalars(graphed).get(tag)


@BOTH
@pytest.mark.parametrize(
    "flags",
    [{"precision": "tf32"}, {"precision": "bf16"}, {"compile": True}, {"compile": True, "cuda_graphs": True}],
    ids=str,
)
def test_modes_that_round_differently_learn_what_eager_does(algorithm, flags):
    """Their runs drift apart from eager's, so the outcomes are compared."""
    task = {"learning_rate": 5e-4, "gamma": 0.9, "end_e": 0, "exploration_fraction": 0.6}
    task = task if algorithm == "dqn" else {"learning_rate": 1e-3, "anneal_lr": False, "anneal_clip": False}
    runs = [on_gpu(algorithm, "eager", **task), on_gpu(algorithm, "fast", **task, **flags)]
    assert summary(runs[0])["gradient_steps"] == summary(runs[1])["gradient_steps"]
    assert min(np.mean([score for _, score, _ in episodes(run)[-80:]]) for run in runs) > 0.9


def test_compiled_dqn_follows_eager_update_by_update():
    """With random actions both see the same data, so the losses themselves can be compared."""
    runs = [on_gpu("dqn", f"run{flag}", end_e=1, compile=flag) for flag in (False, True)]
    np.testing.assert_allclose(*(scalars(run)["losses/q_values"] for run in runs), atol=0.02)


@BOTH
def test_frames_in_host_memory_give_the_same_weights(algorithm, monkeypatch):
    on_device = on_gpu(algorithm, "device")
    monkeypatch.setattr(accelerate, "GPU_HEADROOM", 1e15)
    torch.testing.assert_close(weights(on_gpu(algorithm, "host")), weights(on_device), atol=1e-5, rtol=1e-3)


@BOTH
def test_same_seed_same_weights(algorithm):
    assert same(weights(on_gpu(algorithm, "a")), weights(on_gpu(algorithm, "b")))


@BOTH
def test_a_run_moves_between_devices(algorithm):
    for steps, flags in ((128, {"cuda_graphs": True}), (256, {"cuda": False}), (512, {"cuda_graphs": True})):
        run = on_gpu(algorithm, "run", total_timesteps=steps, **flags)
    assert summary(run)["gradient_steps"] == {"dqn": 108, "ppo": 16}[algorithm]


@pytest.mark.parametrize("seed", range(3))
def test_replay_on_the_gpu_matches_a_naive_buffer(seed):
    check_against_naive(seed, torch.device("cuda"))


def test_every_call_of_a_graph_counts_once():
    total = torch.zeros((), device="cuda")
    add = Graphed(lambda x: total.add_(x) * 1)
    results = [add(torch.tensor(float(i), device="cuda")) for i in range(1, 9)]
    assert [result.item() for result in results] == [1, 3, 6, 10, 15, 21, 28, 36]
