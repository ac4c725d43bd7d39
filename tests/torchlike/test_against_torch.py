"""Values, indices and gradients on random arguments. Seeds cycle through the ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpad import torchlike
from tests.support import assert_close, ints, normal, pick, seeds, with_ties

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("path")]


class Case:
    def __init__(self, seed, ranks=(1, 2, 3)):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.rank = ranks[seed % len(ranks)]
        self.spatial = ints(self.rng, 5, [20, 9, 6][self.rank - 1], self.rank)
        self.batch = pick(self.rng, (), (0,), (1,), (2,), (2,), (2,))
        self.x = with_ties(self.rng, (*self.batch, 4, *self.spatial))
        self.channels_first = pick(self.rng, True, True, False)

    def ints(self, low, high):
        """An argument in one of PyTorch's spellings."""
        values = ints(self.rng, low, high, self.rank)
        return pick(self.rng, values, list(values), values[0])

    def pick(self, *options):
        return pick(self.rng, *options)

    def half_at_most(self, size):
        return [ints(self.rng, 0, k // 2, 1)[0] for k in np.broadcast_to(size, self.rank)]

    def check(self, ours, theirs, *parameters):
        """Both take the input and then the parameters; ours also takes `channels_first`."""
        tensors = [torch.tensor(a, requires_grad=True) for a in (self.x, *parameters)]
        expected = jax.tree.leaves(theirs(*tensors))
        cotangent = with_ties(self.rng, tuple(expected[0].shape))
        gradients = torch.autograd.grad(expected[0], tensors, torch.tensor(cotangent))

        def forward(x, *parameters):
            results = ours(self.to_layout(x), *parameters, channels_first=self.channels_first)
            y, *indices = (
                jnp.moveaxis(r, self.axis, -self.rank - 1) for r in jax.tree.leaves(results)
            )
            return y, indices

        def run(*arrays):
            y, pullback, indices = jax.vjp(forward, *arrays, has_aux=True)
            return [y, *indices, *pullback(cotangent)]

        actual = (jax.jit(run) if self.seed % 2 else run)(self.x, *parameters)
        assert_close(actual, [t.detach().numpy() for t in (*expected, *gradients)])

    @property
    def axis(self):
        return -self.rank - 1 if self.channels_first else -1

    def to_layout(self, x):
        return jnp.moveaxis(x, -self.rank - 1, self.axis)

    def check_layer(self, family, *arguments, **options):
        ours, theirs = (getattr(nn, f"{family}{self.rank}d") for nn in (torchlike, torch.nn))
        self.check(
            lambda x, **layout: ours(*arguments, **options, **layout)(x),
            theirs(*arguments, **options),
        )

    def check_function(self, pattern, *arguments, parameters=()):
        name = pattern.format(f"{self.rank}d")
        ours, theirs = (getattr(nn.functional, name) for nn in (torchlike, torch.nn))
        self.check(
            lambda *arrays, **layout: ours(*arrays, *arguments, **layout),
            lambda *tensors: theirs(*tensors, *arguments),
            *parameters,
        )


@seeds(15)
def test_pad_layers(seed):
    case = Case(seed)
    family = ["Zero", "Constant", "Reflection", "Replication", "Circular"][seed % 5]
    # PyTorch reads out of bounds if circular padding is wider than the cropped input.
    amounts = case.pick(
        2, ints(case.rng, -2, 3, 2 * case.rank), ints(case.rng, 0, 4, 2 * case.rank)
    )
    case.check_layer(f"{family}Pad", amounts, *[1.5] * (family == "Constant"))


@seeds(12)
def test_pad(seed):
    case = Case(seed)
    mode = ["constant", "reflect", "replicate", "circular"][seed % 4]
    case.check_function("pad", ints(case.rng, -1, 4, 2 * case.rank), mode)


@seeds(18)
def test_max_pool(seed):
    case = Case(seed)
    case.x[case.rng.random(case.x.shape) < case.pick(0, 0.1)] = np.nan
    size = case.ints(1, 3)
    stride = case.pick(None, (2,), case.ints(1, 3))
    geometry = size, stride, case.half_at_most(size), case.ints(1, 2)
    flags = case.pick(False, True), case.pick(False, True)
    if seed // 3 % 2:
        case.check_layer("MaxPool", *geometry, *flags)
    else:
        case.check_function(case.pick("max_pool{}", "max_pool{}_with_indices"), *geometry, *flags)


@seeds(18)
def test_avg_pool(seed):
    case = Case(seed)
    size = case.pick((3,), case.ints(1, 4), case.ints(1, 4))
    arguments = [size, case.pick(None, case.ints(1, 3)), case.half_at_most(size)]
    arguments += [case.pick(False, True), case.pick(False, True)]
    arguments += [case.pick(None, None, 5)] * (case.rank > 1)
    if seed // 3 % 2:
        case.check_layer("AvgPool", *arguments)
    else:
        case.check_function("avg_pool{}", *arguments)


@seeds(10)
def test_lp_pool(seed):
    case = Case(seed)
    p = [1, 2, 1.5, np.inf, -2][seed % 5]
    if p in (1.5, -2):
        case.x = abs(case.x) + (p < 0)
    size = 2 if case.rank == 1 else case.ints(1, 3)
    arguments = p, size, case.pick(None, case.ints(1, 3)), case.pick(False, True)
    if seed // 3 % 2:
        case.check_layer("LPPool", *arguments)
    else:
        case.check_function("lp_pool{}", *arguments)


@pytest.mark.quick(6)
@seeds(15)
def test_adaptive_pools(seed):
    case = Case(seed)
    size = case.pick(case.ints(1, 11), (None, 3, 4)[-case.rank :] if case.rank > 1 else (3,))
    [
        lambda: case.check_layer("AdaptiveAvgPool", size),
        lambda: case.check_layer("AdaptiveMaxPool", size, True),
        lambda: case.check_function("adaptive_avg_pool{}", size),
        lambda: case.check_function("adaptive_max_pool{}", size),
        lambda: case.check_function("adaptive_max_pool{}_with_indices", size),
    ][seed % 5]()


@seeds(8)
def test_fractional_pool(seed):
    case = Case(seed, ranks=(2, 3))
    samples = case.rng.random((*(case.batch or (1,)), 4, case.rank), np.float32)
    target = case.pick((case.ints(1, 3), None), (None, 0.5), (None, (0.4, 0.6, 0.3)[: case.rank]))
    arguments = case.ints(1, 2), *target, True
    if seed // 2 % 2:
        name = f"FractionalMaxPool{case.rank}d"
        case.check(
            lambda x, **layout: getattr(torchlike, name)(*arguments, samples, **layout)(x),
            getattr(torch.nn, name)(*arguments, torch.tensor(samples)),
        )
    else:
        name = f"fractional_max_pool{case.rank}d{case.pick('', '_with_indices')}"
        case.check(
            lambda x, **layout: getattr(torchlike.functional, name)(
                x, *arguments, samples, **layout
            ),
            lambda x: getattr(torch.nn.functional, name)(x, *arguments, torch.tensor(samples)),
        )


@seeds(9)
def test_unpool(seed):
    case = Case(seed)
    size = case.ints(2, 3)
    geometry = size, case.pick(None, 3), case.half_at_most(size)
    spelling = case.pick(slice(None), slice(-case.rank, None))

    def round_trip(nn, x, **layout):
        pooled = getattr(nn, f"MaxPool{case.rank}d")(*geometry, return_indices=True, **layout)(x)
        whole = case.batch and spelling == slice(None)
        output_size = tuple(x.shape) if whole else case.spatial
        if seed // 3 % 2:
            return getattr(nn, f"MaxUnpool{case.rank}d")(*geometry, **layout)(*pooled, output_size)
        unpool = getattr(nn.functional, f"max_unpool{case.rank}d")
        return unpool(*pooled, size, geometry[1] or size, geometry[2], output_size, **layout)

    case.check(
        lambda x, **layout: round_trip(torchlike, x, **layout), lambda x: round_trip(torch.nn, x)
    )


@seeds(18)
def test_conv_transpose(seed):
    case = Case(seed)
    groups, size, stride = case.pick(1, 2, 4), ints(case.rng, 1, 4, case.rank), case.ints(1, 3)
    extra = [ints(case.rng, 0, s - 1, 1)[0] for s in np.broadcast_to(stride, case.rank)]
    padding, dilation = case.ints(0, 2), case.ints(1, 2)
    weight, bias = with_ties(case.rng, (4, 2, *size)), with_ties(case.rng, 2 * groups)
    if seed // 3 % 2:
        arguments = stride, padding, extra, groups, dilation
        case.check_function("conv_transpose{}", *arguments, parameters=(weight, bias))
        return

    name = f"ConvTranspose{case.rank}d"
    arguments = 4, 2 * groups, size, stride, padding, 0, groups, True, dilation
    theirs = getattr(torch.nn, name)(*arguments)
    usual = theirs(torch.tensor(case.x)).shape
    target = np.zeros((*usual[: -case.rank], *np.add(usual[-case.rank :], extra)))

    def ours(x, weight, bias, **layout):
        variables = {"params": {"weight": weight, "bias": bias}}
        layer = getattr(torchlike, name)(*arguments, **layout)
        return layer.apply(variables, x, output_size=case.to_layout(target).shape)

    def their_call(x, weight, bias):
        parameters = {"weight": weight, "bias": bias}
        return torch.func.functional_call(theirs, parameters, (x, target.shape))

    case.check(ours, their_call, weight, bias)


@pytest.mark.quick(1)
def test_conv_transpose_is_initialised_as_in_torch():
    arguments = 64, 512, (3, 4), 1, 0, 0, 2
    ours = torchlike.ConvTranspose2d(*arguments).init(jax.random.key(0), normal((64, 2, 2)))
    torch.manual_seed(0)
    theirs = torch.nn.ConvTranspose2d(*arguments).state_dict()
    assert ours["params"].keys() == theirs.keys()
    for name, tensor in theirs.items():
        array = ours["params"][name]
        assert array.shape == tensor.shape
        np.testing.assert_allclose(abs(array).max(), tensor.abs().max(), rtol=0.02)
        np.testing.assert_allclose(array.std(), tensor.std(), rtol=0.1)
