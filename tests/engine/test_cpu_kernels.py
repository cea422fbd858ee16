"""The quicker ways in which a CPU runs a model give the plain way's numbers."""

import pytest
import torch
from vllm.model_executor.layers import utils

from drafting.engine.kernels import half_weights
from drafting.engine.kernels.cpu_graphs import Graphed


def layer_of(weight, remove_weight=True):
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    with half_weights.half_weights():
        utils.dispatch_cpu_unquantized_gemm(layer, remove_weight)
    return layer


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("tokens", [0, 1, 7, 130])
@pytest.mark.parametrize("remove_weight", [True, False])
def test_half_weights_multiply_as_closely_as_float32(tokens, remove_weight):
    weight = (0.02 * random(200, 1000)).bfloat16().float()
    x, bias = random(tokens, 1000), random(200)
    layer = layer_of(weight, remove_weight)
    assert isinstance(layer.cpu_linear, half_weights.HalfLinear)
    exact = x.double() @ weight.double().T + bias
    assert torch.allclose(layer.cpu_linear(x, layer.weight, bias).double(), exact, 0, 5e-6)
    assert layer.weight.numel() == (0 if remove_weight else weight.numel())


def test_a_16_bit_model_gets_its_own_dtype_back():
    weight, x = random(64, 96).bfloat16(), random(2, 3, 96).bfloat16()
    y = layer_of(weight).cpu_linear(x, None, None)
    torch.testing.assert_close(y, (x.double() @ weight.double().T).bfloat16())


@pytest.mark.parametrize(
    ("weight", "halved"),
    [
        (random(64, 96), False),
        (random(64, 96).bfloat16() * 2.0**17, True),
        (random(64, 96).bfloat16() * 2.0**-20, True),
    ],
    ids=["too fine", "too large", "too small"],
)
def test_weights_that_float16_cannot_hold_as_they_are_are_not_rounded(weight, halved):
    weight, x = weight.float(), random(3, 96)
    layer = layer_of(weight.clone())
    assert isinstance(layer.cpu_linear, half_weights.HalfLinear) == halved
    y = layer.cpu_linear(x, layer.weight, None)
    assert torch.dist(y, x @ weight.T) < 1e-6 * y.norm()


class Model:
    """Has views, writes in place, allocation, and an operation with two results."""

    def __init__(self):
        self.weight, self.passes = random(8, 8), 0

    def forward(self, positions, hidden, unused=None):
        self.passes += 1
        left, right = (hidden @ self.weight).chunk(2, dim=-1)
        left.mul_(positions[:, None])
        total = torch.zeros(len(positions), 4).add_(left.to(torch.float32))
        torch.sub(total, right, out=(difference := torch.empty_like(total)))
        return difference.max(dim=1)


@torch.inference_mode()
def test_a_graph_gives_the_models_results_without_its_python():
    model = Model()
    graphed, cases = Graphed(model.forward), []
    for turn, tokens in enumerate([1, 3, 1, 3, 3, 100, 100]):
        inputs = {"positions": torch.arange(tokens) + turn, "hidden": random(tokens, 8) - turn}
        cases.append((graphed(**inputs, unused=None), Model().forward(**inputs)))
    for found, expected in cases:  # an earlier result is not overwritten by a later one
        assert all(map(torch.equal, found, expected))
    assert model.passes == 4  # one to record each small size, and every large pass


@torch.inference_mode()
@pytest.mark.parametrize(
    "forward",
    [lambda positions: positions * int(positions[0]), lambda positions: positions.nonzero()],
)
def test_a_model_that_looks_at_its_data_is_not_repeated(forward):
    graphed = Graphed(forward)
    for positions in torch.tensor([[2, 3], [0, 5]]):
        assert torch.equal(graphed(positions=positions), forward(positions))
