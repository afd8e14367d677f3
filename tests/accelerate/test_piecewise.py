"""`PiecewiseSequential` gives what `nn.Sequential` gives, whatever it is made of."""

import copy

import pytest
import torch
from torch import nn

from cleanrl_utils.accelerate import piecewise

pytestmark = pytest.mark.quick


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


OUTSIDER = torch.ones((), requires_grad=True)
LAYERS = {
    "": nn.Tanh(),
    "draws random numbers": nn.Dropout(),
    "changes a tensor in place": nn.BatchNorm2d(4),
    "`sub` to a statistic of the batch": Apply(lambda x: x - x.mean()),
    "mixes the samples": Apply(lambda x: x.flip(0)),
}


@pytest.fixture(autouse=True)
def two_threads_and_few_kept_micro_batches(monkeypatch):
    monkeypatch.setattr(piecewise, "KEPT_MICRO_BATCHES", 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def twins(middle):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.MaxPool2d(3, 2, 1), middle, nn.Flatten(), nn.Linear(36, 5)]
    return piecewise.PiecewiseSequential(*copy.deepcopy(layers)), nn.Sequential(*copy.deepcopy(layers))


def derivatives(layers, penalised=False):
    torch.manual_seed(1)
    outputs = layers(torch.randn(150, 3, 8, 8).contiguous(memory_format=torch.channels_last))
    loss = outputs.float().cumsum(0).tanh().mean()  # every sample bears on the later ones
    if penalised:
        loss = sum(part.square().sum() for part in torch.autograd.grad(loss, layers.parameters(), create_graph=True))
    first = torch.autograd.grad(loss, [*layers.parameters(), OUTSIDER], allow_unused=True, retain_graph=True)
    return outputs, first, torch.autograd.grad(loss, layers.parameters()), dict(layers.state_dict())


@pytest.mark.parametrize("cause", LAYERS)
def test_results_gradients_and_state_are_those_of_the_plain_layers(cause, capsys):
    ours, plain = twins(LAYERS[cause])
    results = derivatives(ours)
    torch.testing.assert_close(results, derivatives(plain))
    said = capsys.readouterr().out
    assert cause in said if cause else not said and len(results[0].grad_fn.next_functions) == 5


def test_a_tensor_that_is_not_among_its_parameters_learns_too():
    ours, plain = map(derivatives, twins(Apply(lambda x: x * OUTSIDER)))
    torch.testing.assert_close(ours, plain)
    assert ours[1][-1] != 0


def test_second_derivatives():
    ours, plain = twins(nn.Tanh())
    torch.testing.assert_close(
        derivatives(ours, penalised=True), derivatives(plain, penalised=True), atol=1e-3, rtol=1e-4
    )


def test_the_micro_batches_inherit_bf16():
    with torch.autocast("cpu", torch.bfloat16):
        ours, plain = map(derivatives, twins(nn.Tanh()))
    assert ours[0].dtype == torch.bfloat16
    torch.testing.assert_close(ours, plain, atol=5e-3, rtol=0.05)


def test_a_layer_that_turns_random_later_is_not_differentiated_with_other_noise():
    ours, _ = twins(nn.Dropout(0))
    derivatives(ours)
    ours[2].p = 0.5
    loss = ours(torch.randn(150, 3, 8, 8)).sum() - 150 * ours[4].bias.sum()  # which is linear in the last weights
    (gradient,) = torch.autograd.grad(loss, ours[4].weight)
    torch.testing.assert_close((gradient * ours[4].weight).sum(), loss, atol=1e-3, rtol=1e-4)
