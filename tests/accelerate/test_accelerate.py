"""Fast modes against plain eager PyTorch, on the CPU."""

import copy
import functools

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
    agent, batch = network("ppo"), random_batch("ppo", 2 * accelerate.PIECE_SIZE + 7)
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
    accelerator, samples = Accelerator(small_args("ppo")), torch.ones(2 * accelerate.PIECE_SIZE, 2)
    with pytest.raises(ZeroDivisionError):
        backward(accelerator, lambda x: 1 / 0, torch.nn.Linear(2, 1), [samples])
    assert torch.get_num_threads() == accelerator.threads


def test_batch_norm_is_not_split():
    model, sizes = torch.nn.BatchNorm1d(2), []
    backward(
        Accelerator(small_args("ppo")),
        lambda x: (sizes.append(len(x)), {"loss": model(x).mean()})[1],
        model,
        [torch.randn(100, 2)],
    )
    assert sizes[-1] == 100 and model.num_batches_tracked == 1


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
