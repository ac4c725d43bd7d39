"""Lengths as formulas, from a symbol and from plain traces."""

import math
import operator
import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import signal

import jaxpad
from jaxpad import ragged
from jaxpad._program.lengths import check
from jaxpad._program.lengths.domain import Domain
from jaxpad._program.lengths.fit import Fit
from jaxpad._program.lengths.length import at
from jaxpad._program.read.graph import Fault
from jaxpad._program.read.structure import compiled
from tests.programs import conv
from tests.ragged.test_apply import assert_each_alone
from tests.support import assert_close, back_end, normal, pick, seeds

pytestmark = pytest.mark.usefixtures("default_promotion")
X = normal((3, 48, 2))


@seeds(4)
def test_arithmetic_is_that_of_ints(seed):
    rng, domain = np.random.default_rng(seed), Domain([range(1, 40), range(1, 30)], (39, 29))
    grid = np.ix_(np.arange(1, 40), np.arange(1, 30))
    pairs = list(zip(domain.lengths, grid))
    for _ in range(40):
        (a, x), number = pick(rng, *pairs), pick(rng, -3, -1, 2, 3, 8)
        operation = pick(
            rng, operator.add, operator.sub, operator.floordiv, operator.mod, "max", "*"
        )
        is_a_division = operation in (operator.floordiv, operator.mod)
        b, y = (number, number) if is_a_division or rng.random() < 0.4 else pick(rng, *pairs)
        if operation == "max":
            pairs.append((jax.core.max_dim(a, b), np.maximum(x, y)))
        elif operation != "*" or np.abs(x).max() < 1000:
            pairs.append((a * b, x * y) if operation == "*" else (operation(a, b), operation(x, y)))
    for length, values in pairs:
        assert (at(length, grid) == values).all()


def test_the_rest_of_a_reshape_is_cancelled():
    height, width = (n // 4 for n in Domain([range(1, 97)] * 2, (96, 96)).lengths)
    assert (6 * height * width) // (-3 * height * width) == -2
    assert ((height + 1) * 8 * width // (width * 4)).key == (2 * height + 2).key


def test_a_comparison_is_found_among_sizes_that_are_not_all_tried():
    domain = Domain([range(1, 10**7)], (10**7 - 1,))
    assert domain.lengths[0] > 3_333_333 and domain.lengths[0] != 5_000_001
    assert domain.trials[0][0] == 3_333_334 and 5_000_001 in domain.trials[0]


FORMULAS = {
    "a line": lambda n: 3 * n - 2,
    "a stride": lambda n: (n + 7) // 320,
    "a pad to a multiple": lambda n: -n % 256,
    "half of one": lambda n: -n % 6 // 2,
    "a rate": lambda n: n * 160 // 441,
    "a most": lambda n: np.minimum(n, 700),
    "a pad to a least": lambda n: np.maximum(900 - n, 0),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_is_found_from_a_few_sizes(name):
    formula, sizes = FORMULAS[name], np.arange(1, 2001)
    domain = Domain([range(1, 2001)], (2000,))
    points = [(int(n),) for n in np.random.default_rng(0).choice(sizes, 10, replace=False)]
    while len(points) < 40:
        fit = Fit(domain, points, range(2, 9))
        length = fit.integer([formula(n) for (n,) in points], domain.lengths)
        if not (size := fit.telling_sizes(points)):
            break
        points.append((size[0],))
    assert (at(length, [sizes]) == formula(sizes)).all()


def traces_of(f, x=X):
    lengths = []
    run = jax.jit(lambda x, n: ragged.apply(lambda x: lengths.append(x.shape[1]) or f(x), x, n))
    run.trace(x, np.full((len(x), x.ndim - 2), 9))
    return lengths


def deep(x):
    for _ in range(12):
        x = jnp.tanh(conv(x) - x.mean(1, keepdims=True))
    return conv(conv(x, stride=2), stride=2)


def test_jax_takes_a_length_as_a_dimension():
    """It does not document how. If that ends, ragged batches are right but slower to read."""
    assert len(traces_of(deep)) <= 6


def test_a_function_that_needs_ints_takes_a_few_more_traces():
    assert len(traces_of(lambda x: deep(deep(deep(deep(x)))) / int(x.shape[1]))) <= 20


def as_torchax_sees(n):
    return n if isinstance(n, int) else 1


def in_ceil_mode(x):
    """As Equinox's pools, which pad by a whole stride if the last window does not fit."""
    after = 3 if (x.shape[1] - 2) % 3 else 0
    return jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (1, 2, 1), (1, 3, 1), [(0, 0), (0, after), (0, 0)]
    )


def padded_as_timm(x):
    n = as_torchax_sees(x.shape[1])
    total = max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0)
    return conv(
        jnp.pad(x, [(0, 0), (total // 2, total - total // 2), (0, 0)]), stride=2, padding="VALID"
    )


def spectrum(x, **frames):
    return abs(signal.stft(x[..., 0], **frames)[2]).swapaxes(1, 2)


FUNCTIONS = {
    "a symbol taken for 1": lambda x: x / as_torchax_sees(x.shape[1]),
    "the last frame by such a symbol": lambda x: x * x[:, as_torchax_sees(x.shape[1]) - 1, None],
    "a pad by such a symbol": padded_as_timm,
    "a root": lambda x: x / math.sqrt(x.shape[1]),
    "a ramp from NumPy": lambda x: x * np.linspace(1, 0, x.shape[1] + 1, dtype="f")[::-1][1:, None],
    "positions from the end": lambda x: x * np.arange(-x.shape[1], 0)[:, None],
    "a crop to an even length": lambda x: x[:, 1:] if x.shape[1] % 2 else x,
    "a step": lambda x: x * (2 if int(x.shape[1]) > 30 else 1),
    "a pad if one is needed": lambda x: (
        jnp.pad(x, [(0, 0), (0, 1), (0, 0)]) if x.shape[1] % 2 else x
    ),
    "a reflected pad": lambda x: jnp.pad(x, [(0, 0), (0, -x.shape[1] % 8), (0, 0)], "reflect"),
    "ceil mode": in_ceil_mode,
    "a resize to an int": lambda x: jaxpad.resize(x, [int(x.shape[1] * 0.8) + 1]),
    "a loop of an int's length": lambda x: jax.lax.scan(
        lambda c, t: (c / 2 + x[:, t],) * 2, x[:, 0], np.arange(x.shape[1])
    )[1].swapaxes(0, 1),
    "an STFT": partial(spectrum, nperseg=2),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_size_is_its_own(name):
    f, sizes = FUNCTIONS[name], np.array([2, 3, 7, 16, 29, 30, 31, 47, 48])[:, None]
    assert_each_alone(f, normal((len(sizes), 48, 2)), sizes)


def in_frames(fill_up):
    return lambda x: jnp.concatenate([x, fill_up(x, -x.shape[1] % 160)], 1).reshape(1, -1, 160)


def gated(x, **frames):
    z = signal.stft(x[..., 0], **frames)[2]
    return signal.istft(z * jax.nn.sigmoid(8 * abs(z) - 1), **frames)[1][..., None]


FRAMED = {
    "Whisper's frames and back": partial(gated, nperseg=400, noverlap=240),
    "a spectrum": partial(spectrum, nperseg=512),
    "a spectrum of short frames": partial(spectrum, nperseg=16, noverlap=12),
    "twos": in_frames(lambda x, n: jnp.full((1, int(n), 1), 2.0)),
    "the first samples": in_frames(lambda x, n: x[:, : int(n)]),
    "the last sample": in_frames(lambda x, n: jnp.broadcast_to(x[:, -1:], (1, int(n), 1))),
}


@pytest.mark.quick(3)
@pytest.mark.filterwarnings("ignore:nperseg")
@pytest.mark.parametrize("room", [2560, 2531])
@pytest.mark.parametrize("name", FRAMED)
def test_a_last_frame_is_filled_up_by_any_remainder(name, room):
    sizes = np.array([room, 1280, 1279, 1281, 777])[:, None]
    assert_each_alone(FRAMED[name], normal((len(sizes), room, 1)), sizes)


THRESHOLDS = {
    "a seventh": lambda n: n / 7,
    "a share": lambda n: 0.3 * n,
    "a share, rounded up": lambda n: jnp.ceil(n * 0.3),
    "two steps": lambda n: n / 7 * 3,
    "a share and more": lambda n: 0.3 * n + 0.7,
    "a ratio": lambda n: 630 / n,
    "past int32 on the way": lambda n: n * 10**8 / (7 * 10**8),
    "a seventh in JAX": lambda n: jnp.divide(n, 7),
    "three steps in JAX": lambda n: (jnp.float32(n) / 2 + 1.5) / 7,
}


@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_fraction_of_the_length_has_the_ties_of_python(name):
    def f(x):
        return x * (jnp.arange(x.shape[1]) < THRESHOLDS[name](x.shape[1]))[:, None]

    sizes = np.arange(1, 100)[:, None]
    y, _ = jax.jit(partial(ragged.apply, f))(np.ones((99, 99, 1), "f"), sizes)
    expected = [min(math.ceil(np.float32(THRESHOLDS[name](n))), n) for n in range(1, 100)]
    assert y.sum((1, 2)).tolist() == expected


POSITIONS = {
    "each its own": lambda n: jnp.floor(jnp.linspace(0, n - 1, n)),
    "buckets": lambda n: jnp.linspace(0, 6, n, endpoint=False).astype(int),
    "buckets by hand": lambda n: jnp.floor(jnp.arange(n) / n * 7),
    "three factors": lambda n: jnp.floor(jnp.arange(n, dtype="f") * 3 / (3 * n) * 7),
    "seven frames": lambda n: jnp.round(jnp.linspace(0, n - 1, 7)).sum(keepdims=True),
}


@pytest.mark.quick(2)
@pytest.mark.optimized
@pytest.mark.parametrize("has_x64", [False, True])
@pytest.mark.parametrize("name", POSITIONS)
def test_scaled_positions_have_the_ties_of_a_plain_call(name, has_x64):
    def f(x):
        return x * POSITIONS[name](x.shape[1])[:, None]

    sizes = np.arange(8, 85)
    with jax.enable_x64(has_x64):
        ys, _ = jax.jit(partial(ragged.apply, f))(np.ones((len(sizes), 84, 1)), sizes[:, None])
        alone = jax.jit(lambda: [f(jnp.ones((1, n, 1)))[0] for n in sizes])()
    ys = np.asarray(ys)
    assert [y[:n].tolist() for y, n in zip(ys, sizes)] == [y.tolist() for y in alone]


def crossing(x, mode):
    """The indices pass both ends."""
    rows, columns = (jnp.arange(2 * n) * 2 // 3 - 1 for n in x.shape[1:3])
    return x.at[:, rows[:, None], columns].get(mode=mode, fill_value=7 if mode == "fill" else None)


@pytest.mark.parametrize(
    "f",
    [
        partial(crossing, mode="clip"),
        partial(crossing, mode="fill"),
        lambda x: x[:, jnp.arange(x.shape[1]), jnp.arange(x.shape[2])[:, None]],
    ],
)
def test_rows_of_indices_that_cross(f):
    assert_each_alone(f, normal((3, 9, 7, 2)), np.array([(9, 7), (4, 7), (5, 2)]))


OF_BOTH_AXES = {
    "a column for each row": lambda h, w: jnp.floor(jnp.linspace(0, w - 1, h)),
    "a ratio of the sides": lambda h, w: jnp.floor(jnp.arange(h) * (w / h)),
    "a ratio of the sides in JAX": lambda h, w: jnp.floor(jnp.arange(h) * jnp.divide(w, h)),
    "a share of that ratio": lambda h, w: jnp.floor(jnp.arange(h) * (0.7 * w / h)),
    "a fine share of it": lambda h, w: jnp.floor(jnp.arange(h) * 1001 * (1000 / 1001 * w / h)),
    "a share with four places": lambda h, w: jnp.floor(jnp.arange(h) * 5000 * (0.1234 * w / h)),
    "over a ratio of the sides": lambda h, w: jnp.floor(jnp.arange(h) / (h / w)),
    "buckets of the area": lambda h, w: jnp.floor(jnp.arange(h) * 1.0 * w / (h * w) * 7),
    "a seventh of the area": lambda h, w: jnp.full(h, jnp.ceil(jnp.divide(h * w, 7))),
    "a seventh of both sides": lambda h, w: jnp.full(h, jnp.ceil((jnp.float32(h) + w) / 7)),
}


@pytest.mark.quick(2)
@pytest.mark.optimized
@pytest.mark.parametrize("name", OF_BOTH_AXES)
def test_numbers_of_two_axes_have_the_ties_of_a_plain_call(name):
    def f(x):
        return x * OF_BOTH_AXES[name](*x.shape[1:3])[:, None, None]

    sizes = [(h, w) for h in range(7, 57, 7) for w in (3, 12, h, 49)]
    ys, _ = jax.jit(partial(ragged.apply, f))(
        np.ones((len(sizes), 56, 56, 1), "f"), np.array(sizes)
    )
    alone = jax.jit(lambda: [f(jnp.ones((1, h, w, 1)))[0, :, 0] for h, w in sizes])()
    assert [y[:h, 0].tolist() for y, (h, _) in zip(ys, sizes)] == [y.tolist() for y in alone]


def test_a_whole_ratio_of_two_lengths_is_exact():
    def f(x):
        return x * jnp.ceil(x.shape[1] / x.shape[2])

    sizes = np.array([(21, 7), (42, 14), (49, 7), (45, 15), (20, 3)])
    assert_each_alone(f, normal((len(sizes), 50, 16, 1)), sizes)


def test_an_offset_that_a_symbol_gets_wrong_is_seen():
    assert_each_alone(FUNCTIONS["the last frame by such a symbol"], X)


def test_a_known_size_is_checked():
    def f(x):
        return x * (2 if int(x.shape[1]) == 413 else 1)

    x = normal((3, 1000, 2))
    assert_close(ragged.apply(f, x, [[1000], [412], [414]])[0][0], x[0])
    with pytest.raises(ValueError, match=r"sizes holds \(413,\)"):
        ragged.apply(f, x, [[1000], [413], [414]])


@pytest.mark.parametrize("layer", [conv, jaxpad.conv])
def test_two_spellings_are_compared_at_full_precision(layer, monkeypatch):
    def f(x):
        kernel = normal((3, 64, 64)) / 14
        return x @ kernel[1] if x.shape[1] == 1 else layer(x, kernel)

    def noting(program, *evaluate):
        def run(*arrays):
            with back_end("gpu"):
                texts.append(compiled(program, *evaluate).lower(*arrays).as_text())
            return compiled(program, *evaluate)(*arrays)

        return run

    texts = []
    monkeypatch.setattr(check, "compiled", noting)
    with jax.default_matmul_precision(None):  # On a GPU, the factors then have 10 bits.
        assert_each_alone(f, normal((3, 49, 64)), np.array([[49], [1], [16]]), 1e-2)
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", "".join(texts))
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.quick(1)
@seeds(6)
def test_the_remainders_of_deep_layers_are_told_apart(seed):
    def f(x):
        for _ in range(5):
            totals = [1 + int(n) % 2 for n in x.shape[1:3]]
            x = jnp.pad(x, [(0, 0), *((n // 2, n - n // 2) for n in totals), (0, 0)])
            x = conv(x, normal((3, 3, 2, 2)) / 3, 2, "VALID")
        return x

    rng = np.random.default_rng(seed)
    shape = rng.integers(64, 100, 2)
    assert_each_alone(f, normal((3, *shape, 2)), rng.integers(20, shape + 1, (3, 2)))


def halved(x, times):
    for _ in range(times):
        x = conv(x, normal((3, 3, 2, 2)) / 3, 2, [(1, 1), (1, 1)])
    return x


def reflected_to_a_multiple(x):
    """As restoration models do. A trace has a border only on an axis that needs one."""
    return jnp.pad(x, [(0, 0), *((0, -int(n) % 4) for n in x.shape[1:3]), (0, 0)], "reflect")


def with_a_deep_skip(x):
    """It takes four sizes in every 32, as GLPN does."""
    x = halved(x, 2)
    return x + halved(x, 3).repeat(8, 1).repeat(8, 2) / int(x.shape[1])


def with_uneven_skips(x, depth=4):
    """As MONAI's basic U-Net, which takes no small picture."""
    if not depth:
        return x * (1 / (int(x.shape[1] * x.shape[2]) - 1))
    y = with_uneven_skips(nn.max_pool(x, (2, 2), (2, 2)), depth - 1).repeat(2, 1).repeat(2, 2)
    return x + jnp.pad(y, [(0, 0), *((0, int(n) % 2) for n in x.shape[1:3]), (0, 0)], "edge")


def with_a_least_size(x):
    """As Inception, in a storage that is not much larger."""
    if min(map(int, x.shape[1:3])) < 75:
        raise ValueError("too small")
    return x - x.mean()


def resized_to_a_common_size(x):
    return jax.image.resize(x, (1, 8, 8, 2), "linear") / int(x.shape[1])


PICTURES = {
    with_a_least_size: [(96, 96), (80, 85), (75, 93)],
    resized_to_a_common_size: [(24, 24), (8, 13), (13, 8), (8, 8)],
    reflected_to_a_multiple: [(40, 40), (27, 33), (36, 22), (13, 24)],
    with_a_deep_skip: [(96, 96), (64, 61), (30, 94)],
    with_uneven_skips: [(64, 64), (37, 50), (19, 63)],
}


@pytest.mark.parametrize("f", PICTURES)
def test_a_model_of_pictures_that_needs_ints(f):
    sizes = np.array(PICTURES[f])
    assert_each_alone(f, normal((len(sizes), *sizes[0], 2)), sizes)


def test_a_side_is_not_taken_for_a_stair_of_the_area():
    domain = Domain([range(1, 4)] * 2, (3, 3))
    height, width = domain.lengths
    fit = Fit(domain, [(3, 3), (3, 2), (2, 2), (2, 1)], ())
    assert fit.integer([3, 3, 2, 2], [512 * height * width]).key == height.key


def test_a_number_is_not_explained_by_a_length_that_was_zero():
    domain = Domain([range(1, 9)], (8,))
    fit = Fit(domain, [(1,), (2,), (4,)], ())
    with pytest.raises(Fault, match="no way"):
        fit.number(np.array([np.pi, np.e, 2**0.3]), 1e-6)


@pytest.mark.slow
def test_two_axes_that_need_ints():
    def f(x):
        _, height, width, _ = map(int, x.shape)
        tokens = conv(x, normal((3, 3, 2, 2)), 2).reshape(1, -1, 2)
        tokens = jnp.concatenate([tokens.mean(1, keepdims=True), tokens / (height * width)], 1)
        return jax.nn.softmax(tokens, 1)[:, 1:].reshape(1, (height + 1) // 2, -1, 2)

    assert_each_alone(f, normal((3, 20, 26, 2)), np.array([[20, 26], [7, 12], [14, 3]]))
