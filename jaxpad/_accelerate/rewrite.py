"""Evaluates a jaxpr with jaxpad's operations in place of lax's, through all its inner programs."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxpad._accelerate import chains, norms, pools
from jaxpad._accelerate.calls import borders_of, copying_pad, resizing
from jaxpad._accelerate.convolutions import LaxConvolution
from jaxpad._accelerate.dense import Dense, is_dense
from jaxpad._accelerate.format_2 import resuming_format_2
from jaxpad._accelerate.fused import fused, pointwise, with_input_remade
from jaxpad._accelerate.layout import with_channels_last
from jaxpad._accelerate.swap import Left, Replacement, Task, Wiring
from jaxpad._native.convolution import FEWEST_PACKED
from jaxpad._plan.errors import ArgumentError
from jaxpad._program.read import calls
from jaxpad._program.read.calls import inexact_places, varying_places
from jaxpad._program.read.graph import Sources, place_of
from jaxpad._program.read.nearest import is_a_resize
from jaxpad._program.read.pads import is_a_pad
from jaxpad._program.read.structure import compiled

# JAX compiles an inner program once if it is given the same object, and programs never change.
_rewritten_programs = weakref.WeakKeyDictionary[ClosedJaxpr | Jaxpr, ClosedJaxpr | Jaxpr]()
# While this is true, an accelerated function is the plain one. It is part of jit's cache key.
suspended = jax.make_user_context(default_value=False)


class Finding(NamedTuple):
    """What became of one operation.

    Attributes:
        place: The layer, the primitive and the line of source.
        replacement: What jaxpad runs in its place, or None if it was left as it is.
        reason: Why it was left.
    """

    place: str
    replacement: str | None
    reason: str | None = None

    def __str__(self) -> str:
        return f"{self.place}: {self.replacement or f'left, as {self.reason}'}"


class Rewriter:
    """It adds to `findings`, if it is given any."""

    def __init__(self, findings: list[Finding] | None = None) -> None:
        self._findings = findings
        # Each jaxpr is kept too, so that its id stays its own.
        self._has_work: dict[int, tuple[Jaxpr, bool]] = {}

    def call(self, f: Callable[..., Any], *arrays: Any) -> Any:
        """`f` takes and gives trees of arrays."""
        if suspended.value:
            return f(*arrays)
        program, types = jax.make_jaxpr(f, return_shape=True)(*arrays)
        leaves = jax.tree.leaves(arrays)
        is_traced = any(isinstance(a, jax.core.Tracer) for a in (*program.consts, *leaves))
        if is_traced or self._findings is not None:
            results = self.run(program, (), *leaves)
        else:
            results = list(compiled(program, accelerated_jaxpr)(program.consts, *leaves))
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def run(self, program: Any, sources: Sources, *arrays: Any) -> list[Any]:
        constants = getattr(program, "consts", ())
        return self.run_jaxpr(calls.jaxpr_of(program), sources, [*constants, *arrays])

    def run_jaxpr(self, jaxpr: Jaxpr, sources: Sources, arrays: Sequence[Any]) -> list[Any]:
        """`arrays` has the constants, and then the arguments."""
        if not resuming_format_2.value and (turned := with_channels_last(jaxpr)):
            jaxpr, arrays = calls.jaxpr_of(turned), [*turned.consts, *arrays]
        variables = [*jaxpr.constvars, *jaxpr.invars]
        fixed = {v: a for v, a in zip(variables, arrays) if not isinstance(a, jax.core.Tracer)}
        tasks = self._plan(jaxpr, fixed, sources)
        return self._perform(tasks, variables, arrays, jaxpr.outvars, sources)

    def _perform(
        self,
        tasks: Sequence[Task],
        variables: Sequence[Any],
        arrays: Sequence[Any],
        wanted: Sequence[Any],
        sources: Sources,
    ) -> list[Any]:
        values = dict(zip(variables, arrays))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for task in tasks:
            equation, operands = task.equation, list(map(read, task.operands))
            source = equation.source_info
            name_stack = source_info_util.current_name_stack() + source.name_stack
            with (
                source_info_util.user_context(source.traceback, name_stack=name_stack),
                equation.ctx.manager,
            ):
                if task.replacement:
                    results = [task.replacement(*operands)]
                else:
                    results = self._bind(equation, operands, (*sources, source))
            values.update(zip(equation.outvars, results))
        return list(map(read, wanted))

    def _plan(self, jaxpr: Jaxpr, fixed: dict[Var, Any], sources: Sources) -> list[Task]:
        wiring, outcomes = Wiring(jaxpr, fixed), dict[int, str | Left]()
        for equation in reversed(wiring.equations):  # So a convolution has first claim on its pad.
            if _is_a_layer(equation, wiring) and not wiring.is_swapped(equation):
                try:
                    outcomes[id(equation)] = _swap(equation, wiring)
                except Left as left:
                    outcomes[id(equation)] = left.with_traceback(None)
                except ArgumentError as error:  # jaxpad's functions have limits of their own.
                    outcomes[id(equation)] = Left(f"jaxpad would refuse it ({error})")

        tasks = {id(task.equation): task for task in wiring.tasks()}
        found = chains.Chains(list(tasks.values()), jaxpr.outvars, wiring.fixed)
        epilogues, makers = list(found.after_convolutions()), {}

        def put(chain: list[Task], task: Task) -> None:
            for each in chain[:-1]:
                del tasks[id(each.equation)]
            tasks[id(chain[-1].equation)] = task

        for chain in found.alone():
            put(chain, self._joined(chain, sources, pointwise))
            outcomes[id(chain[-1].equation)] = "fused into one pass"
            if found.is_only_convolved(chain[-1].result):
                makers[chain[-1].result] = self._joined(chain, sources)
        for head, followers in epilogues:
            making = found.making_fixed_weights(head)
            if making is None and isinstance(x := head.operands[0], Var) and x in makers:
                head = _with_maker(head, makers[x])
            chain = [head, *followers]
            if followers:
                outcomes[id(chain[-1].equation)] = "fused into the layer before it"
            if making is not None:
                task = self._joined([*making, *chain], sources, fused, fixed)
            elif followers and chains.is_a_large_grid(head.result):
                after = self._joined(followers, sources, pointwise)
                task = self._joined([head, after], sources, fused)
            else:
                task = self._joined(chain, sources, fused) if followers else head
            # A profile then shows the call under the convolution's name.
            equation = task.equation.replace(source_info=head.equation.source_info)
            put(chain, task._replace(equation=equation))
        for equation in wiring.equations:
            if id(equation) in outcomes:
                self._note(equation, sources, outcomes[id(equation)])
        return list(tasks.values())

    def _note(self, equation: JaxprEqn, sources: Sources, outcome: str | Left) -> None:
        if self._findings is None:
            return
        place = _place(equation, sources)
        is_left = isinstance(outcome, Left)
        self._findings.append(
            Finding(place, None, str(outcome)) if is_left else Finding(place, str(outcome))
        )

    def _joined(
        self,
        chain: list[Task],
        sources: Sources,
        call: Callable[..., Any] | None = None,
        fixed: dict[Var, Any] | None = None,
    ) -> Task:
        """One task for all, as `call(f, *operands)`. `f` closes over the `fixed` ones."""
        closed = {v: fixed[v] for v in chains.operands_of(chain) if fixed and v in fixed}
        operands = [variable for variable in chains.operands_of(chain) if variable not in closed]

        def run(*arrays: Any) -> Any:
            given = [*operands, *closed], [*arrays, *closed.values()]
            return self._perform(chain, *given, [chain[-1].result], sources)[0]

        return Task(chain[-1].equation, operands, partial(call, run) if call else run)

    def _holds_work(self, equation: JaxprEqn) -> bool:
        jaxprs = list(jaxprs_in_params(equation.params))
        if "_prim" in equation.params:  # Under JAX's newest flags, that holds the program.
            loop = calls.loop_of(equation)
            body = loop.body if loop else calls.inner_program(equation)
            jaxprs = [calls.jaxpr_of(body)] if body else []
        for jaxpr in jaxprs:
            if id(jaxpr) not in self._has_work:
                wiring = Wiring(jaxpr)
                has_work = any(
                    _is_a_layer(e, wiring) or chains.is_own_convolution(e) or self._holds_work(e)
                    for e in wiring.equations
                )
                self._has_work[id(jaxpr)] = jaxpr, has_work
            if self._has_work[id(jaxpr)][1]:
                return True
        return False

    def _bind(self, equation: JaxprEqn, operands: list[Any], here: Sources) -> list[Any]:
        name, params = calls.name_of(equation), equation.params
        is_whole = name in calls.FUSED or is_a_pad(equation) or is_a_resize(equation)
        if is_whole or chains.is_own_convolution(equation) or not self._holds_work(equation):
            return calls.bind(equation, operands)
        if name == "jit" and _hides_fixed_weights(equation, operands):
            return self.run(params["jaxpr"], here, *operands)
        if name in calls.HOLDERS:
            rewritten = {key: self._rewritten(params[key], here) for key in calls.HOLDERS[name]}
            return calls.bind(equation, operands, params | rewritten)
        if name == "shard_map":
            return self._on_shards(params, here)(*operands)
        if name == "RematTraced":
            body = partial(self.run, params["_prim"].jaxpr, here)
            return jax.checkpoint(body, policy=params["_prim"].policy)(*operands)
        if kind := calls.custom_derivative(equation):
            body = partial(self.run, calls.inner_program(equation), here)
            return (_with_jvp if kind == "jvp" else _with_vjp)(body, equation)(*operands)
        self._note(equation, here[:-1], Left("jaxpad cannot look inside this primitive"))
        return calls.bind(equation, operands)

    def _rewritten(self, program: Any, here: Sources) -> Any:
        if isinstance(program, tuple):
            return tuple(self._rewritten(branch, here) for branch in program)
        if program not in _rewritten_programs or self._findings is not None:
            types = calls.types_of(calls.jaxpr_of(program).invars)
            new = jax.make_jaxpr(lambda *arrays: self.run(program, here, *arrays))(*types)
            is_closed = isinstance(program, ClosedJaxpr)
            _rewritten_programs[program] = new if is_closed else calls.jaxpr_of(new)
        return _rewritten_programs[program]

    def _on_shards(self, params: dict[str, Any], here: Sources) -> Callable[..., Any]:
        return jax.shard_map(
            lambda *arrays: tuple(self.run(params["jaxpr"], here, *arrays)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )


def accelerated_jaxpr(
    jaxpr: Jaxpr, constants: Sequence[jax.Array], *arrays: jax.Array
) -> list[jax.Array]:
    return Rewriter().run_jaxpr(jaxpr, (), [*constants, *arrays])


def _hides_fixed_weights(call: JaxprEqn, operands: Sequence[Any]) -> bool:
    """Within the call they would be arguments. One that places its arrays has to stay."""
    shardings = *call.params["in_shardings"], *call.params["out_shardings"]
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    fixed = [a for a in operands if not isinstance(a, jax.core.Tracer)]
    return len(fixed) < len(operands) and any(np.size(a) >= FEWEST_PACKED for a in fixed)


def _with_maker(layer: Task, maker: Task) -> Task:
    """It stays as it is unless the maker reads one grid, which is less to keep than its result."""
    shapes = [t.shape for t in calls.types_of([maker.result, *maker.operands])]
    count, run, make = len(layer.operands), layer.replacement, maker.replacement
    if not (run and make) or shapes.count(shapes[0]) > 2:
        return layer
    return layer._replace(
        operands=[*layer.operands, *maker.operands],
        replacement=lambda *arrays: with_input_remade(run, arrays[:count], make, arrays[count:]),
    )


def _place(equation: JaxprEqn, sources: Sources) -> str:
    is_jitted = equation.primitive.name == "jit"
    name = equation.params["name"].lstrip("_") if is_jitted else calls.name_of(equation)
    return place_of(name, (*sources, equation.source_info))


def _is_a_layer(equation: JaxprEqn, wiring: Wiring) -> bool:
    return (
        equation.primitive.name in ("conv_general_dilated", *pools.NAMES)
        or any(is_of_kind(equation) for is_of_kind in (is_a_pad, is_a_resize))
        or is_dense(equation, wiring)
        or norms.is_part_of_one(equation, wiring)
    )


def _swap(equation: JaxprEqn, wiring: Wiring) -> str:
    """Says what now stands in the equation's place, or raises `Left`."""
    if equation.primitive.name == "conv_general_dilated":
        return _swap_convolution(equation, wiring)
    if is_dense(equation, wiring):
        return _swap_with_bias(Dense(equation), [equation], list(equation.invars), wiring)
    if norms.is_part_of_one(equation, wiring):
        return norms.swap(equation, wiring)
    name, replacement = _replacement(equation)
    _check_fits(replacement, equation)
    wiring.replace([equation], replacement, equation.invars)
    return name


def _check_fits(replacement: Replacement, equation: JaxprEqn) -> None:
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in calls.types_of(equation.invars)]
    ours, (theirs,) = jax.eval_shape(replacement, *types), calls.types_of(equation.outvars)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise Left("jaxpad's result would have another type")


def _replacement(equation: JaxprEqn) -> tuple[str, Replacement]:
    if is_a_pad(equation):
        return "pad", copying_pad(borders_of(equation))
    return ("resize", resizing(equation)) if is_a_resize(equation) else pools.pool(equation)


def _swap_convolution(equation: JaxprEqn, wiring: Wiring) -> str:
    """It takes in a pad before it, if nothing else reads what lies between."""
    convolution, (x, kernel) = LaxConvolution(equation), equation.invars
    pad = wiring.before(x)
    with contextlib.suppress(Left):
        if pad and is_a_pad(pad) and convolution.with_borders(borders_of(pad)):
            return _swap_with_bias(convolution, [pad, equation], [pad.invars[0], kernel], wiring)
    return _swap_with_bias(convolution, [equation], [x, kernel], wiring)


def _swap_with_bias(
    layer: LaxConvolution | Dense, chain: list[JaxprEqn], operands: list[Any], wiring: Wiring
) -> str:
    name = f"{layer.name}, with its pad" if len(chain) > 1 else layer.name
    adder = wiring.after(chain[-1])
    if adder and adder.primitive.name == "add":
        (other,) = (atom for atom in adder.invars if atom is not chain[-1].outvars[0])
        if layer.takes_as_bias(*calls.types_of([other])):
            operands.append(other)
            chain.append(adder)
            name += ", with its bias"
    wiring.replace(chain, layer, operands, is_a_convolution=not layer.is_gradient)
    return name


def _with_jvp(body: Callable[..., Any], equation: JaxprEqn) -> Callable[..., Any]:
    """`body`, with the equation's own rule, which is rewritten too when it is needed."""
    function = jax.custom_jvp(lambda *arrays: body(*arrays))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        varying = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def both(primals: list[Any], tangents: list[Any]) -> Any:
            call = partial(calls.bind_with, equation, primals, varying)
            results, changes = jax.jvp(call, [primals[i] for i in varying], tangents)
            return results, [changes[i] for i in inexact_places(results)]

        results, changes = Rewriter().call(both, list(primals), [tangents[i] for i in varying])
        given = dict(zip(inexact_places(results), changes))
        blanks = (np.zeros(result.shape, jax.dtypes.float0) for result in results)
        return results, [given.get(i, blank) for i, blank in enumerate(blanks)]

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(body: Callable[..., Any], equation: JaxprEqn) -> Callable[..., Any]:
    function = jax.custom_vjp(lambda *arrays: body(*arrays))
    varying = varying_places(equation)

    def with_pullback(*arrays: Any) -> Any:
        return jax.vjp(
            partial(calls.bind_with, equation, arrays, varying), *(arrays[i] for i in varying)
        )

    def backward(pullback: Callable[..., Any], cotangents: Any) -> Any:
        def pull(pullback: Callable[..., Any], inexact: list[Any]) -> Any:
            given = dict(zip(inexact_places(cotangents), inexact))
            return pullback([given.get(i, blank) for i, blank in enumerate(cotangents)])

        inexact = [cotangents[i] for i in inexact_places(cotangents)]
        given = dict(zip(varying, Rewriter().call(pull, pullback, inexact)))
        return tuple(given.get(i) for i in range(len(equation.invars)))

    function.defvjp(lambda *arrays: Rewriter().call(with_pullback, *arrays), backward)
    return function
