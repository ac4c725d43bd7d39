"""Traces a function at several lengths, and turns a fault into an error for the user."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxpad._ops.borders import POLES
from jaxpad._plan.errors import ArgumentTypeError, ArgumentValueError
from jaxpad._plan.layout import with_lengths
from jaxpad._program.graph import Fault, Shape
from jaxpad._program.structure import compiled
from jaxpad.tiling._compare import compare
from jaxpad.tiling._reach import Analysis


class Traces:
    def __init__(self, f: Callable[[Any], Any], dtype: Any, way_out: str) -> None:
        if not callable(f):
            raise ArgumentTypeError(f"f must be a function of one array, got {type(f).__name__}")
        self.f, self.dtype, self.way_out = f, jax.dtypes.canonicalize_dtype(dtype), way_out
        self._programs: dict[Shape, Any] = {}

    def program(self, shape: Shape) -> tuple[Any, Any]:
        """The jaxpr, and the types of its results."""
        if shape not in self._programs:
            trace = jax.make_jaxpr(lambda x: self.f(x), return_shape=True)
            self._programs[shape] = trace(jax.ShapeDtypeStruct(shape, self.dtype))
        return self._programs[shape]

    def analyse(self, shape: Shape, dim: int) -> Analysis:
        program = self.program(shape)[0]
        if not program.out_avals:
            raise ArgumentValueError(
                "f returns no arrays; it must return a grid, or a tree of them"
            )
        with self.explained(dim):
            return Analysis(program, dim)

    def check(self, whole: Analysis, shape: Shape, dim: int, length: int) -> Analysis:
        """The analysis at another `length`, where `f` must do the same."""
        other = with_lengths(shape, [(dim, length)])
        try:
            self.program(other)
        except Exception as error:  # A function may refuse a shape in any way.
            raise ArgumentValueError(
                f"f takes the shape {shape} but not {other}, so it cannot be split on axis {dim}; "
                f"{self.way_out}. It raised {type(error).__name__}: {error}"
            ) from error
        analysis = self.analyse(other, dim)
        with self.explained(dim):
            compare(whole, analysis)
        return analysis

    def check_longer(self, shape: Shape, dim: int) -> Analysis:
        """The analysis at a length that shows the axis, however short it is in `shape`."""
        given = self.analyse(shape, dim)
        growth = given.tile_length(given.reach.multiple) + given.length
        growth += -growth % given.reach.multiple
        if given.least > given.length:
            with contextlib.suppress(Exception):  # `check` explains a shape that is refused.
                self.program(longer := with_lengths(shape, [(dim, given.length + growth)]))
                shape = longer
            given = self.analyse(shape, dim)
        self.check(given, shape, dim, given.length + growth)
        return given

    @contextlib.contextmanager
    def explained(self, dim: int) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            assert fault.node
            if POLES in fault.node.scope:  # Its pieces look like a position code, or like a roll.
                fault.reason = "crosses a pole, which lies half way round the globe"
            raise ArgumentValueError(
                f"f cannot be split on axis {dim} of its input: {fault}; "
                f"{fault.way_out or self.way_out}"
            ) from None

    def compiled(self, shape: Shape) -> Callable[[Any], Any]:
        """`f`, with the arrays that it closes over as arguments, so that XLA does not copy them."""
        if isinstance(self.f, jax.stages.Wrapped):
            return self.f
        program, types = self.program(shape)
        run, constants = compiled(program), jax.device_put(program.consts)
        return lambda x: jax.tree.unflatten(jax.tree.structure(types), run(constants, x))
