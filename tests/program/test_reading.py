"""The reader of programs keeps up with JAX."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from jax import lax

import jaxpad
from jaxpad import tiling
from jaxpad._program.follow import Follower
from jaxpad._program.read.graph import Fault, Node, Track
from jaxpad._program.read.walk import argument
from jaxpad._program.rule import link_of
from jaxpad.streaming import Stream
from tests.programs import KERNEL, conv, with_parameters
from tests.streaming.feeding import assert_streams, feed
from tests.support import assert_close, normal

X = normal((2, 24, 2))
FLAGS = ["jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3", "jax_scan3"]


def is_elementwise(function, arrays):
    """By its values: it takes any number of rows, and the order of the rows does not matter."""
    order = np.array([3, 0, 4])
    y, some = function(*arrays), function(*(a[order] for a in arrays))
    pairs = zip(jax.tree.leaves(y), jax.tree.leaves(some), strict=True)
    return all(
        a.shape == arrays[0].shape and np.allclose(a[order], b, equal_nan=True) for a, b in pairs
    )


def elementwise_calls(module):
    """Each function of the module that keeps the shape of some like arrays, and its program."""
    for name, function in vars(module).items():
        if (
            name.startswith("_")
            or not callable(function)
            or inspect.isclass(function)
            or name in LEFT_OUT
        ):
            continue
        for count, dtype in [(n, t) for n in (1, 2, 3) for t in ("float32", "int32")]:
            types = [jax.ShapeDtypeStruct((7, 2), dtype)] * count
            try:
                program = jax.make_jaxpr(function)(*types)
            except Exception:
                continue
            if program.out_avals and all(aval.shape == (7, 2) for aval in program.out_avals):
                yield name, function, program
                break


LEFT_OUT = {"isin", "load", "save", "savez", "set_printoptions", "printoptions", "fromfile"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", [jnp, jax.nn, jax.scipy.special], ids=lambda m: m.__name__)
def test_every_elementwise_function_has_a_rule(module):
    checked, refused = 0, {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for name, function, program in elementwise_calls(module):
            arguments = list(map(argument, program.in_avals))
            for node in arguments:
                node.track = Track(0)
            faults = [node.fault for node in Follower().results(program, arguments) if node.fault]
            arrays = [
                (abs(normal((7, 2), i)) * 2 + 1).astype(a.dtype) for i, a in enumerate(arguments)
            ]
            checked += 1
            try:
                if faults and is_elementwise(function, arrays):
                    refused[name] = f"{faults[0].node.name} {faults[0].reason}"
            except (TypeError, ValueError):
                continue
    assert checked > 25 and not refused


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.gcd((9 * x).astype("int32"), 12).astype("float32"),
        lambda x: jax.scipy.special.expn(2, abs(x) + 0.5),
        jnp.vectorize(lambda x: lax.while_loop(lambda x: x < 3, lambda x: x + 0.75, x)),
    ],
)
def test_a_loop_that_each_element_runs_alone(f):
    with jax.numpy_dtype_promotion("standard"):
        assert_close(tiling.apply(f, X, [4]), f(X))
        assert_streams(lambda x: conv(f(x)), X, 4, [24, 9])


def test_a_parameter_that_a_rule_does_not_know_is_refused():
    source = Node("input", (4, 3), np.dtype("f"))
    node = Node("transpose", (3, 4), source.dtype, [source], {"permutation": (1, 0), "twist": 1})
    with pytest.raises(Fault, match="'twist', which jaxpad's rule does not know"):
        link_of(node, 0, Track(0))


@pytest.fixture(params=[*([flag] for flag in FLAGS), FLAGS], ids=[*FLAGS, "all"])
def flags(request):
    if not set(FLAGS) <= set(jax.config.values):
        pytest.skip("this JAX does not have the flags")
    for flag in request.param:
        jax.config.update(flag, True)
    jax.clear_caches()
    with jax.numpy_rank_promotion("allow"):
        yield request.param
    for flag in request.param:
        jax.config.update(flag, False)
    jax.clear_caches()


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


def layers(x):
    x = jax.ad_checkpoint.checkpoint_name(reversed_gradient(nn.relu(conv(x))), "activation")
    x = jax.checkpoint(lambda x: nn.silu(jaxpad.conv(x, KERNEL)))(x)
    kernels = jnp.stack([KERNEL, -KERNEL]) / 2
    # With jax_scan3, jit drops a loop of which only the carry is used.
    return lax.scan(lambda x, kernel: (conv(x, kernel),) * 2, x, kernels)[1].sum(0)


def test_tiles_and_streams_under_the_flags_of_the_newest_jax(flags):
    assert_close(tiling.apply(layers, X, [4]), layers(X))
    assert_streams(lambda x: with_parameters(nn.RNN(nn.GRUCell(2)))(layers(x)), X, 4, [24, 9])


def test_custom_derivatives_stream_under_those_flags(flags):
    def f(x):
        return reversed_gradient(nn.relu(jaxpad.conv(x, KERNEL, padding="CAUSAL")))

    stream = Stream(f, X)
    gradient = jax.grad(lambda x: stream.step(stream.initial_state(), x)[1].sum())(X)
    assert_close(gradient, jax.grad(lambda x: f(x).sum())(X))


@pytest.mark.parametrize(
    ("policy", "runs"),
    [("dots_saveable", 1), ("dots_with_no_batch_dims_saveable", 2), ("nothing_saveable", 2)],
)
def test_a_checkpoint_policy_holds_under_those_flags(flags, policy, runs):
    def loss(kernel):
        return jnp.sin(jaxpad.conv(X, kernel)).sum()

    saved = jax.checkpoint(loss, policy=getattr(jax.checkpoint_policies, policy))
    step = jax.jit(jax.value_and_grad(saved))
    assert str(step.trace(KERNEL).jaxpr).count("jaxpad_conv[") == runs
    assert_close(step(KERNEL), jax.value_and_grad(loss)(KERNEL))


def test_an_nnx_model_streams_as_an_argument():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Conv(2, 4, 3, rngs=rngs), nnx.RNN(nnx.LSTMCell(4, 3, rngs=rngs)))
    stream = Stream(lambda x, model: model(x), X[:, :4], model)
    with jax.numpy_rank_promotion("allow"):
        assert_close(np.stack(feed(stream, X, 4, [24, 24], model)), model(X))
