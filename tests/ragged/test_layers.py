"""Each item of a ragged batch gets the values and the gradients that it gets alone."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from jaxpad import ragged
from tests import reference
from tests.support import assert_close, ints, normal, pick, seeds, signal, with_ties

NAMES = ["VALID", "SAME", "SAME", "SAME_LOWER", "CAUSAL", "CIRCULAR"]


class Batch:
    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.rank = rank = pick(rng, 1, 1, 2, 2, 3)
        self.spatial = ints(rng, *{1: (14, 30), 2: (8, 12), 3: (5, 6)}[rank], rank)
        self.sizes = np.array([self.spatial, *(rng.integers(self.spatial) for _ in range(4))])
        self.x = with_ties(rng, (5, *self.spatial, pick(rng, 1, 3, 16, 17)))
        self.channels_first = pick(rng, False, True)

    def run(self, function, *weights, cotangent=None):
        """Channels last, with NaN for filler."""
        axis = 1 if self.channels_first else -1
        x = np.where(np.asarray(ragged.mask(self.sizes, self.spatial))[..., None], self.x, np.nan)

        def forward(sizes, x, *weights):
            y, sizes = function(
                jnp.moveaxis(x, -1, axis), sizes, *weights, channels_first=self.channels_first
            )
            return jnp.moveaxis(y, axis, -1), sizes

        @jax.jit
        def both(sizes, *arrays):
            y, pullback, sizes = jax.vjp(partial(forward, sizes), *arrays, has_aux=True)
            cotangent = jnp.asarray(with_ties(self.rng, y.shape))
            return y, sizes, cotangent, pullback(cotangent)

        return jax.tree.map(np.array, both(self.sizes, x, *weights))

    def check(self, function, alone, *weights):
        """`alone(item, i)` gives a result and its pullback, or None if the item is too short."""
        y, sizes, cotangent, gradients = self.run(function, *weights)
        expected_y, expected = np.zeros_like(y), [np.zeros_like(g) for g in gradients]
        for i, size in enumerate(self.sizes):
            item = (i, *map(slice, size))
            if (result := alone(self.x[item], item) if size.all() else None) is None:
                assert 0 in sizes[i] or function.func is ragged.pad
                expected_y[i] = y[i] if function.func is ragged.pad else 0
                continue
            np.testing.assert_array_equal(sizes[i], result[0].shape[:-1])
            outputs = (i, *map(slice, sizes[i]))
            expected_y[outputs] = result[0]
            dx, *others = jax.tree.leaves(result[1](cotangent[outputs]))
            expected[0][item] = dx
            for total, part in zip(expected[1:], others):
                total += np.asarray(part)
        assert_close((y, list(gradients)), (expected_y, expected))


def pool_alone(reducer, options, mask, x, item):
    cells, amounts = [], []
    for n, k, s, padding, d in zip(x.shape, *list(options.values())[:4]):
        amounts.append(
            ((k - 1) * d // 2, ((k - 1) * d + 1) // 2) if padding == "CIRCULAR" else (0, 0)
        )
        ceil_mode = options["ceil_mode"] and padding != "CIRCULAR"
        padding = "VALID" if padding == "CIRCULAR" else padding
        cells.append(reference.sliding_cells(n + sum(amounts[-1]), k, s, padding, d, ceil_mode))
    if not all(cells):
        return None
    wrapped, unwrap = reference.pad(x, amounts, ["wrap"] * len(cells))
    mask = mask if mask is None else np.pad(mask[item], amounts, "wrap")
    y, _, pullback = reference.pool(reducer, wrapped, cells, mask)
    return y, lambda cotangent: unwrap(pullback(cotangent))[0]


@pytest.mark.quick(6)
@seeds(16)
def test_pools(seed, path):
    batch = Batch(seed)
    rng, rank = batch.rng, batch.rank
    sizes = ints(rng, 1, 5 - rank, rank)
    options = {
        "window_shape": sizes,
        "strides": ints(rng, 1, 6 - rank, rank),
        "padding": [pick(rng, *NAMES, ints(rng, 0, k - 1, 2)) for k in sizes],
        "window_dilation": ints(rng, 1, pick(rng, 1, 1, 2), rank),
        "ceil_mode": pick(rng, False, True),
    }
    mask = pick(rng, None, None, None, rng.random(batch.x.shape[:-1]) < 0.7)
    if seed % 2:
        batch.x[rng.random(batch.x.shape) < pick(rng, 0, 0.8)] = -np.inf
        pool, reducer = partial(ragged.max_pool, **options, mask=mask), reference.maximum
    else:
        counts, divisor = pick(rng, False, True), pick(rng, None, None, 3)
        pool = partial(
            ragged.avg_pool, **options, mask=mask, count_include_pad=counts, divisor=divisor
        )
        reducer = reference.mean(counts and mask is None, divisor)
    batch.check(pool, partial(pool_alone, reducer, options, mask))


@seeds(6)
def test_adaptive_bins_follow_the_item(seed, path):
    batch = Batch(seed + 100)
    counts = [pick(batch.rng, None, 1, 2, 3, 7) for _ in range(batch.rank)]

    def alone(x, _):
        cells = [reference.adaptive_cells(n, count or n) for n, count in zip(x.shape, counts)]
        return reference.pool(reference.mean(), x, cells)[::2]

    batch.check(partial(ragged.adaptive_avg_pool, output_size=counts), alone)


@seeds(6)
def test_pad(seed, path):
    batch = Batch(seed + 200)
    amounts = [ints(batch.rng, 0, 4, 2) for _ in range(batch.rank)]
    modes = [pick(batch.rng, "constant", "reflect", "symmetric", "edge", "wrap") for _ in amounts]
    value = pick(batch.rng, 0, 7)
    pad = partial(ragged.pad, padding=amounts, mode=modes, value=value)
    batch.check(pad, lambda x, _: reference.pad(x, amounts, modes, value))


@pytest.mark.quick(3)
@seeds(6)
def test_conv_transpose(seed, path):
    batch = Batch(seed + 300)
    rng, rank = batch.rng, batch.rank
    kernel, bias = with_ties(rng, (*ints(rng, 1, 4, rank), batch.x.shape[-1], 2)), normal(2)
    padding = [pick(rng, *NAMES, 1) for _ in range(rank)]
    strides = ints(rng, 1, 3, rank)
    extra = [0 if name == "CIRCULAR" else rng.integers(s) for name, s in zip(padding, strides)]
    options = {"strides": strides, "padding": padding, "output_padding": extra, "bias": bias}

    def alone(x, _):
        try:
            return jax.vjp(partial(jaxpad.conv_transpose, **options), x, kernel)
        except ValueError:
            return None

    batch.check(partial(ragged.conv_transpose, **options), alone, kernel)


def test_the_last_window_of_an_item_is_its_own():
    y, sizes = ragged.max_pool(signal([1, 2, 3, np.nan]), [3], (2,), 2)
    assert ragged.adaptive_avg_pool(y, sizes, (1,))[0].item() == 2


def test_an_item_too_short_for_the_window_gets_size_zero():
    y, sizes = ragged.avg_pool(np.ones((3, 8, 1)), [[0], [2], [3]], (3,))
    assert (sizes[:, 0].tolist(), y.sum((1, 2)).tolist()) == ([0, 0, 1], [0, 0, 1])


@pytest.mark.slow
def test_a_network_with_flax_convolutions_item_by_item(path):
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, sizes):
            x, sizes = ragged.pad(x, sizes, [2], mode="reflect")
            x, sizes = nn.tanh(nn.Conv(16, (5,), padding="VALID")(x)), sizes - 4
            x, sizes = ragged.max_pool(x, sizes, (3,), 2, "SAME")
            x = nn.tanh(nn.Conv(16, (3,))(x))
            x, sizes = ragged.avg_pool(x, sizes, (4,), 4, ceil_mode=True)
            return ragged.adaptive_avg_pool(x, sizes, (2,))[0], sizes

    lengths = np.array([[37], [24], [30], [17]])
    x = np.where(np.asarray(ragged.mask(lengths, [40]))[..., None], normal((4, 40, 3)), np.nan)
    variables = Network().init(jax.random.key(0), x, lengths)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def run(variables, x, sizes):
        y, sizes = Network().apply(variables, x, sizes)
        return jnp.sin(y).sum(), (y, sizes)

    (_, (y, sizes)), gradients = run(variables, x, lengths)
    assert sizes[:, 0].tolist() == [5, 3, 4, 3]
    alone = [run(variables, x[i, :n], lengths[i]) for i, (n,) in enumerate(lengths)]
    assert_close(y, np.stack([result[0][1][0] for result in alone]))
    assert_close(gradients, jax.tree.map(lambda *g: sum(g), *(result[1] for result in alone)), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: ragged.max_pool(x, [3, 4], (2,)),
            r"max_pool: sizes has shape \(2,\) but needs \(2, 1\)",
        ),
        (lambda x: ragged.avg_pool(x, [[3], [9]], (2,)), "sizes holds 9, but sizes run from 0 to"),
        (lambda x: ragged.mask([[3], [4]], x.shape), "does not fit sizes .* without the channels"),
        (lambda x: ragged.adaptive_avg_pool(x, [[3], [4]], [50000]), "limit of 46340"),
        (
            lambda x: ragged.conv_transpose(x, [[3], [4]], np.ones((2, 1, 1)), output_size=[8]),
            "output_size .* use output_padding",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 8, 1)))
