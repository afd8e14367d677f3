"""Fast modes against plain eager PyTorch, on the CPU."""

import copy
import functools
import sys
import types

import numpy as np
import pytest
import torch
from helpers import SCRIPTS, cue_games, network, random_batch, small_args, train

import dqn_atari
import ppo_procgen
from cleanrl_utils import accelerate
from cleanrl_utils.accelerate import Accelerator


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def loss_of(algorithm, model):
    args = small_args(algorithm)
    if algorithm == "ppo":
        clip_coef = torch.tensor(0.2)
        return lambda *batch: ppo_procgen.ppo_loss(model, ppo_procgen.Batch(*batch), clip_coef, args)
    target = copy.deepcopy(model)
    return lambda *batch: {"loss": dqn_atari.td_loss(model, target, dqn_atari.Batch(*batch), args)[0]}


def backward(accelerator, loss, model, batch):
    stats = accelerator.in_pieces(loss)(*batch)
    model.zero_grad()
    stats["loss"].backward()
    return stats


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def relative_error(a, b):
    return ((a - b).norm() / b.norm()).item()


@pytest.mark.parametrize("threads", [1, 2])
def test_accumulated_gradients_equal_the_whole_minibatch(threads):
    agent, batch = network("ppo"), random_batch("ppo", 2 * accelerate.MICRO_BATCH + 7)
    expected = loss_of("ppo", agent)(*batch)
    expected["loss"].backward()
    whole = gradient(agent)
    torch.set_num_threads(threads)
    accelerator = Accelerator(small_args("ppo"))
    stats = backward(accelerator, loss_of("ppo", agent), agent, batch)
    first = gradient(agent)
    assert relative_error(first, whole) < 1e-4
    torch.testing.assert_close(stats, expected)
    backward(accelerator, loss_of("ppo", agent), agent, batch)
    assert torch.equal(gradient(agent), first) and torch.get_num_threads() == accelerator.threads


def test_a_loss_that_fails_leaves_torch_its_threads():
    torch.set_num_threads(2)
    accelerator, samples = Accelerator(small_args("ppo")), torch.ones(2 * accelerate.MICRO_BATCH, 2)
    with pytest.raises(ZeroDivisionError):
        backward(accelerator, lambda x: 1 / 0, torch.nn.Linear(2, 1), [samples])
    assert torch.get_num_threads() == accelerator.threads


class Scaled(torch.autograd.Function):
    """The identity, with a gradient that is normalised over the batch."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


def written_in_place(y):
    out = torch.zeros(len(y), 4)
    out[:] = y
    return out


# Each is a term of the outputs `y`, the network `net` and the call's number `t`. Many have no effect at first.
SPLIT = {
    "a weight that rises": lambda y, net, t: t * y.abs().mean(),
    "a penalty on the weights": lambda y, net, t: sum(p.square().sum() for p in net.parameters()).sqrt(),
    "a learned weight": lambda y, net, t: net.bias.exp().mean() * y.mean(),
    "a mean that comes in later": lambda y, net, t: y.tanh().mean() if t > 1 else 0,
    "a mean of means": lambda y, net, t: y.mean(1).mean() / 2,
}
WHOLE = {
    "a hinge on a mean": lambda y, net, t: (y.mean() - 99 + 49.5 * t).relu(),
    "a hinge on each output's mean": lambda y, net, t: (y.mean(0) - 99 + 49.5 * t).relu().mean(),
    "a hinge on a buffer's mean": lambda y, net, t: (written_in_place(y).mean() - 99 + 49.5 * t).relu(),
    "a branch on a mean": lambda y, net, t: (2 if y.mean() > 99 - 49.5 * t else 1) * y.abs().mean(),
    "a mask that is full at first": lambda y, net, t: y[y < 99 - 33 * t].mean(),
    "a product of means": lambda y, net, t: t * y.mean() * y.abs().mean(),
    "a contrast whose weight rises": lambda y, net, t: t * (y @ y.T).logsumexp(1).mean(),
    "a deviation that comes in later": lambda y, net, t: y.std() if t > 1 else 0,
    "a normalised gradient": lambda y, net, t: Scaled.apply(y).mean(),
    "a rare random branch": lambda y, net, t: (1 + (np.random.random() < 0.2 * t)) * y.mean(),
    "a running mean": lambda y, net, t: (y * net.average.lerp_(torch.ones(4), 0.1)).mean(),
    "a variance of wide features": lambda y, net, t: t * (y.repeat(1, 64) - y.repeat(1, 64).mean(0)).square().mean(),
    "a generator of its own": lambda y, net, t: (1 + (net.rng.random() < 0.3 * t)) * y.mean(),
    "a generator of torch's": lambda y, net, t: (1 + (torch.rand(1, generator=net.stream) < 0.3 * t).sum()) * y.mean(),
    "batch normalisation": lambda y, net, t: net.norm(y).tanh().mean(),
}


@pytest.mark.parametrize("name", SPLIT | WHOLE)
def test_an_edited_loss_has_the_whole_batch_s_gradient_at_every_call(name, capsys):
    model, samples, results = torch.nn.Linear(4, 4), torch.randn(100, 4), []
    model.norm, model.average = torch.nn.BatchNorm1d(4), torch.zeros(4)
    model.rng, model.stream = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def loss(net, x, t):
        y = net(x)
        return {"loss": y.square().mean() + (SPLIT | WHOLE)[name](y, net, t)}

    for function in (Accelerator(small_args("ppo")).in_pieces(loss), loss):
        np.random.seed(0)
        net, seen = copy.deepcopy(model), []
        for t in range(4):
            stats = function(net, samples, t)
            seen.append([stats, torch.autograd.grad(stats["loss"], [net.weight, net.bias])])
        results.append([seen, net.state_dict(), net.average, np.random.random(), net.rng.random()])
    torch.testing.assert_close(*results)
    assert ("taken whole" in capsys.readouterr().out) == (name in WHOLE)


def test_a_loss_that_counts_its_calls_gets_whole_batches(capsys):
    model, sizes = torch.nn.Linear(2, 1), []

    def loss(x):
        sizes.append(len(x))
        return {"loss": model(x).mean()}

    backward(Accelerator(small_args("ppo")), loss, model, [torch.randn(100, 2)])
    assert sizes == [100] and "`sizes`" in capsys.readouterr().out


SIDE_EFFECTS = {
    "a global tensor": "TOTAL.add_(1)",
    "a global in a comprehension": "[TOTAL.add_(1) for _ in range(1)]",
    "a default argument": "total.add_(1)",
    "a class attribute": "Base.count += 1",
    "a new attribute": "self.count += 1",
    "another module": "beside.count += 1",
    "a deque": "SEEN.append(1)",
}
NETWORK = """
import collections, torch, beside
TOTAL, DEFAULT, SEEN = torch.zeros(()), torch.zeros(()), collections.deque()
class Base(torch.nn.Linear):
    count = 0
class Network(Base):
    def forward(self, x, total=DEFAULT):
        {}
        return super().forward(x)
"""


@pytest.mark.parametrize("name", SIDE_EFFECTS)
def test_a_side_effect_of_the_network_happens_once_a_call(name, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "beside", beside := types.ModuleType("beside"))
    beside.count = 0
    exec(NETWORK.format(SIDE_EFFECTS[name]), names := {"__name__": "mine"})
    model = names["Network"](2, 1)
    backward(Accelerator(small_args("ppo")), lambda x: {"loss": model(x).mean()}, model, [torch.randn(100, 2)])
    assert names["TOTAL"] + names["DEFAULT"] + len(names["SEEN"]) + beside.count + model.count == 1
    assert "taken whole" in capsys.readouterr().out


def test_the_other_results_have_gradients_too():
    agent, batch, results = network("ppo", network="cnn_small"), random_batch("ppo", 40), []
    for loss in (Accelerator(small_args("ppo")).in_pieces(loss_of("ppo", agent)), loss_of("ppo", agent)):
        stats = loss(*batch)
        results.append(torch.autograd.grad(2 * stats["loss"] + stats["value_loss"], agent.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_fused_adam_on_channels_last_equals_plain_adam(algorithm):
    """The fused kernel walks memory in order, so a gradient in another layout would update the wrong weights."""
    fast, accelerator = network(algorithm), Accelerator(small_args(algorithm))
    plain = copy.deepcopy(fast).to(memory_format=torch.contiguous_format)
    batch = random_batch(algorithm, 40 if algorithm == "ppo" else 4)
    backward(accelerator, loss_of(algorithm, fast), fast, batch)
    for source, parameter in zip(fast.parameters(), plain.parameters(), strict=True):
        parameter.grad = source.grad.contiguous()
    torch.optim.Adam(fast.parameters(), **accelerator.adam_options).step()
    torch.optim.Adam(plain.parameters(), foreach=False).step()
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("algorithm", "options"), [("dqn", {}), ("ppo", {}), ("ppo", {"network": "cnn_small"})])
@pytest.mark.parametrize(
    ("flags", "loss_tolerance", "gradient_tolerance"),
    [({"precision": "bf16"}, 1e-2, 0.2), ({"compile": True}, 1e-5, 1e-3)],
)
def test_fast_modes_agree_with_eager(algorithm, options, flags, loss_tolerance, gradient_tolerance, monkeypatch):
    if not options:  # building kernels is slow, and is done for the small network
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    model, batch, results = network(algorithm, **options), random_batch(algorithm, 8), []
    for mode in ({}, flags):
        accelerator = Accelerator(small_args(algorithm, **mode))
        stats = backward(accelerator, accelerator.forward(loss_of(algorithm, model)), model, batch)
        assert {value.dtype for value in stats.values()} == {torch.float32}
        results.append((stats["loss"], gradient(model)))
    assert relative_error(results[1][0], results[0][0]) < loss_tolerance
    assert relative_error(results[1][1], results[0][1]) < gradient_tolerance


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_bf16_acts_and_learns_in_bf16_with_fp32_heads(algorithm, monkeypatch):
    monkeypatch.setattr(SCRIPTS[algorithm], "make_envs", cue_games(algorithm))
    seen = set()

    def note(module, inputs, output):
        if isinstance(output, torch.Tensor) and module.training:  # evaluation is in fp32
            seen.add((type(module).__name__, torch.is_grad_enabled(), output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        train(algorithm, precision="bf16", total_timesteps=88)
    for name, dtype in (("Conv2d", torch.bfloat16), ("Float32Linear", torch.float32)):
        assert {entry[1:] for entry in seen if entry[0] == name} == {(False, dtype), (True, dtype)}


def test_modes_that_need_a_gpu_say_why_they_are_off(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    accelerator = Accelerator(small_args("dqn", cuda=True, cuda_graphs=True, precision="tf32"))
    assert (accelerator.device.type, accelerator.graphs, accelerator.precision) == ("cpu", False, "fp32")
    assert len(accelerator.notes) == 3 and all("GPU" in note for note in accelerator.notes)
