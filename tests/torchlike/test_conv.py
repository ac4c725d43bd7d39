"""PyTorch's convolutions, loaded from a `state_dict`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import torchlike
from jaxpad.torchlike import functional
from tests.support import assert_close, ints, kernels_in, normal, pick, seeds, value_and_pullback

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Using padding='same'")]


def draw(seed):
    rng = np.random.default_rng(seed)
    rank, padding = 1 + seed % 3, pick(rng, "same", "valid", 1, 2)
    stride = 1 if padding == "same" else ints(rng, 1, 2, rank)
    geometry = ints(rng, 1, 4, rank), stride, padding, pick(rng, 1, 2), pick(rng, 1, 2)
    mode = ["zeros", "reflect", "replicate", "circular"][seed % 4]
    x = normal((*pick(rng, (), (2,)), 4, *ints(rng, 7, 9, rank)))
    return f"Conv{rank}d", (4, 6, *geometry, True, mode), x


@seeds(12)
def test_values_and_gradients(seed, path):
    name, arguments, x = draw(seed)
    theirs, ours = (getattr(library, name)(*arguments) for library in (torch.nn, torchlike))
    given = torch.tensor(x, requires_grad=True)
    y = theirs(given)
    y.backward(torch.tensor(cotangent := normal(y.shape)))
    state = {key: value.numpy() for key, value in theirs.state_dict().items()}
    gradients = {key: value.grad.numpy() for key, value in theirs.named_parameters()}
    actual = value_and_pullback(
        lambda x, state: ours.apply({"params": state}, x), cotangent, x, state
    )
    assert_close(actual, (y.detach().numpy(), (given.grad.numpy(), gradients)), 1e-4)


def test_nnx_loads_a_state_dict():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    name, arguments, x = draw(1)
    theirs = getattr(torch.nn, name)(*arguments)
    ours = getattr(jaxpad.nnx, name)(*arguments, rngs=nnx.Rngs(0))
    nnx.update(ours, {key: value.numpy() for key, value in theirs.state_dict().items()})
    assert_close(ours(x), theirs(torch.tensor(x)).detach().numpy())


def test_same_puts_the_odd_position_after_and_takes_no_stride():
    x, weight = np.float32([[1, 2, 3]]), np.float32([[[1, 10]]])
    assert functional.conv1d(x, weight, padding="same").tolist() == [[21, 32, 3]]
    with pytest.raises(ValueError, match="conv1d: padding 'same' needs a stride of 1, got 2"):
        functional.conv1d(x, weight, stride=2, padding="same")


HARD_DATA = {
    "noise": lambda rng, x: x,
    "sparse": lambda rng, x: x * (rng.random(x.shape) < 0.003),
    "integer": lambda rng, x: np.round(4 * x),
    "offset": lambda rng, x: x + 1000,
    "outliers": lambda rng, x: np.where(rng.random(x.shape) < 1e-4, 1e9, x),
}
LARGE_LAYERS = [  # With the kernel that each is there to reach.
    ("winograd", "Conv2d", (32, 32, 3, 1, 1), (2, 32, 40, 40)),
    ("winograd", "Conv2d", (32, 32, 3), (2, 32, 40, 40)),
    ("winograd", "Conv1d", (64, 64, 7, 1, 9, 3), (2, 64, 1024)),
    ("winograd", "Conv3d", (16, 16, 3, 1, 1), (1, 16, 12, 16, 16)),
    ("winograd", "ConvTranspose2d", (32, 32, 5, 1, 2), (2, 32, 32, 32)),
    ("dense", "Conv2d", (32, 64, 3, 2, 1), (2, 32, 40, 40)),
    ("dense", "ConvTranspose2d", (64, 32, 4, 2, 1), (2, 64, 20, 20)),
    ("depthwise", "Conv2d", (96, 96, 3, 1, 1, 1, 96), (2, 96, 28, 28)),
    ("planes", "Conv2d", (2, 2, 7, 1, 3), (2, 2, 96, 96)),
]


@pytest.mark.quick(9)
@pytest.mark.parametrize("data", HARD_DATA)
@pytest.mark.parametrize(("kernel", "name", "arguments", "shape"), LARGE_LAYERS)
@pytest.mark.optimized
def test_large_layers_on_hard_data(kernel, name, arguments, shape, data):
    """Each result must round as its own pixel's products do, or its own row's of the weights."""
    rng, ours = np.random.default_rng(0), getattr(torchlike, name)(*arguments, channels_first=False)
    theirs = getattr(torch.nn, name)(*arguments, bias=False)
    weight = normal(theirs.weight.shape, 1)
    x, cotangent = (
        np.float32(HARD_DATA[data](rng, normal(s, len(s) + i)))
        for i, s in enumerate([shape, theirs(torch.zeros(shape)).shape])
    )

    def in_torch(*arrays):
        cotangent, *operands = (torch.tensor(np.float64(a), requires_grad=True) for a in arrays)
        y = torch.func.functional_call(theirs, {"weight": operands[1]}, operands[0])
        return [a.detach().numpy() for a in (y, *torch.autograd.grad(y, operands, cotangent))]

    def layer(x, weight):
        variables = {"params": {"weight": weight, "bias": np.zeros(arguments[1], "f")}}
        return jnp.moveaxis(ours.apply(variables, jnp.moveaxis(x, 1, -1)), -1, 1)

    assert jaxpad.cpu_kernels() == "jax" or kernel in kernels_in(jax.jit(layer).lower(x, weight))
    y, gradients = value_and_pullback(layer, cotangent, x, weight)
    sizes = in_torch(abs(cotangent), abs(x), abs(weight))
    for actual, expected, size, axis in zip(
        (y, *gradients), in_torch(cotangent, x, weight), sizes, (1, 1, (0, 1))
    ):
        assert (abs(np.asarray(actual) - expected) <= 2e-5 * size.max(axis, keepdims=True)).all()
