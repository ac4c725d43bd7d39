"""PyTorch's convolutions, loaded from a `state_dict`."""

import numpy as np
import pytest

from jaxpad import torchlike
from jaxpad.torchlike import functional
from tests.support import assert_close, ints, normal, pick, seeds, value_and_pullback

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
    theirs, ours = (
        getattr(torch.nn, name)(*arguments),
        getattr(jaxpad.nnx, name)(*arguments, rngs=nnx.Rngs(0)),
    )
    nnx.update(ours, {key: value.numpy() for key, value in theirs.state_dict().items()})
    assert_close(ours(x), theirs(torch.tensor(x)).detach().numpy())


def test_same_puts_the_odd_position_after_and_takes_no_stride():
    x, weight = np.float32([[1, 2, 3]]), np.float32([[[1, 10]]])
    assert functional.conv1d(x, weight, padding="same").tolist() == [[21, 32, 3]]
    with pytest.raises(ValueError, match="conv1d: padding 'same' needs a stride of 1, got 2"):
        functional.conv1d(x, weight, stride=2, padding="same")
