"""Small models, written once over `nn`, with the same weights in PyTorch and in Flax."""

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxpad import torchlike
from tests.support import assert_close, normal, value_and_pullback

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


def segnet(nn, ops, x):
    pool, unpool, stack = nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2), []
    for _ in range(2):
        x = ops.relu(ops.conv(nn.ZeroPad2d(1)(x), 6, 3))
        (x, indices), shape = pool(x), x.shape
        stack.append((indices, shape))
    for indices, shape in reversed(stack):
        x = ops.relu(ops.conv(nn.ZeroPad2d(1)(unpool(x, indices, output_size=shape)), 6, 3))
    return x


def cyclegan_generator(nn, ops, x):
    x = ops.relu(ops.conv(nn.ReflectionPad2d(3)(x), 4, 7))
    for channels in 6, 8:
        x = ops.relu(ops.conv(nn.ZeroPad2d(1)(x), channels, 3, stride=2))
    x = x + ops.conv(nn.ReflectionPad2d(1)(x), 8, 3)
    for channels in 6, 4:
        layer = nn.ConvTranspose2d(x.shape[1], channels, 3, stride=2, padding=1, output_padding=1)
        x = ops.relu(ops.apply(layer, x))
    return ops.conv(nn.ReflectionPad2d(3)(x), 3, 7)


def pspnet_head(nn, ops, x):
    x = nn.MaxPool2d(3, 2, 1, ceil_mode=True)(x)
    branches = [ops.relu(ops.conv(nn.AdaptiveAvgPool2d(bins)(x), 2, 1)) for bins in (1, 2, 3, 6)]
    features = ops.concatenate([x, *(ops.resize(b, tuple(x.shape[2:])) for b in branches)], 1)
    return ops.conv(nn.ZeroPad2d(1)(features), 5, 3)


class TorchOps:
    """The layers that are not jaxpad's business. It draws the weights as they are first needed."""

    relu, concatenate = staticmethod(torch.relu), staticmethod(torch.cat)

    def __init__(self):
        self.states = []

    def apply(self, layer, x):
        self.states.append(dict(layer.named_parameters()))
        return layer(x)

    def conv(self, x, channels, size, stride=1):
        return self.apply(torch.nn.Conv2d(x.shape[1], channels, size, stride), x)

    def resize(self, x, size):
        return torch.nn.functional.interpolate(x, size, mode="bilinear")


class JaxOps:
    relu, concatenate = staticmethod(flax.linen.relu), staticmethod(jnp.concatenate)

    def __init__(self, states):
        self.states = iter(states)

    def apply(self, layer, x):
        return layer.apply({"params": next(self.states)}, x)

    def conv(self, x, channels, size, stride=1):
        state = next(self.states)
        y = lax.conv(x, state["weight"], (stride, stride), "VALID")
        return y + state["bias"][None, :, None, None]

    def resize(self, x, size):
        return jax.image.resize(x, (*x.shape[:2], *size), "bilinear")


@pytest.mark.parametrize("model", [segnet, cyclegan_generator, pspnet_head])
def test_forward_and_backward(model, path):
    torch.manual_seed(0)
    ops, x = TorchOps(), torch.tensor(normal((2, 3, 19, 22)), requires_grad=True)
    y = model(torch.nn, ops, x)
    cotangent = normal(tuple(y.shape), 1)
    y.backward(torch.tensor(cotangent))

    tensors = x, ops.states
    actual = value_and_pullback(
        lambda x, states: model(torchlike, JaxOps(states), x),
        cotangent,
        *jax.tree.map(lambda t: t.detach().numpy(), tensors),
    )
    gradients = jax.tree.map(lambda t: np.asarray(t.grad), tensors)
    assert_close(actual, (y.detach().numpy(), gradients), 1e-4)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_state_dict_loads_into_nnx(rank, bias):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import jaxpad.nnx

    arguments, x = (4, 6, 3, 2, 1, 1, 2, bias), torch.randn(2, 4, *[3] * rank)
    theirs = getattr(torch.nn, f"ConvTranspose{rank}d")(*arguments)
    ours = getattr(jaxpad.nnx, f"ConvTranspose{rank}d")(*arguments, rngs=nnx.Rngs(0))
    nnx.update(ours, {name: tensor.numpy() for name, tensor in theirs.state_dict().items()})
    assert_close(nnx.jit(lambda m, x: m(x))(ours, x.numpy()), theirs(x).detach().numpy())


def test_a_complex_layer(path):
    theirs = torch.nn.ConvTranspose2d(2, 3, 3, 2, dtype=torch.complex64)
    ours, x = (
        torchlike.ConvTranspose2d(2, 3, 3, 2, dtype="complex64"),
        torch.randn(1, 2, 4, 4, dtype=torch.complex64),
    )
    weight = ours.init(jax.random.key(0), x.numpy())["params"]["weight"]
    assert weight.dtype == np.complex64 and weight.imag.any()
    params = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    assert_close(ours.apply({"params": params}, x.numpy()), theirs(x).detach().numpy())
