"""The equations that hold a program of their own, as each supported JAX spells them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh

T = TypeVar("T")
_JAX = Path(jax.__file__).parent
FUSED = ("jaxpad_fused", "jaxpad_pointwise")
PLACEMENTS = ("sharding", "out_sharding")  # The parameters that lay a result out on a mesh.
_CALLS = (
    "jit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "checkpoint",
    "remat",
    "remat2",
    *FUSED,
)
# The equations that take their inner programs back as they gave them, and those parameters.
HOLDERS = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
_WITHOUT_RULES = ("RematTraced", "CheckpointName")
_CUSTOM: dict[str, Literal["jvp", "vjp"]] = {
    "custom_jvp_call": "jvp",
    "custom_vjp_call": "vjp",
    "CustomVJPTraced": "vjp",
}


def jaxpr_of(program: ClosedJaxpr | Jaxpr) -> Jaxpr:
    """Some equations hold a program with its constants, and some without."""
    return getattr(program, "jaxpr", program)  # type: ignore[arg-type]


def types_of(variables: Sequence[Any]) -> list[ShapedArray]:
    return [variable.aval for variable in variables]


def inexact_places(types: Sequence[ShapedArray | jax.Array]) -> list[int]:
    return [i for i, t in enumerate(types) if jax.dtypes.issubdtype(t.dtype, np.inexact)]


def varying_places(equation: JaxprEqn) -> list[int]:
    """The operands of a call with a custom derivative that it may be differentiated for."""
    fixed = equation.params.get("num_consts", 0)
    return [i for i in inexact_places(types_of(equation.invars)) if i >= fixed]


def name_of(equation: JaxprEqn) -> str:
    """With flags such as `jax_remat3`, one primitive stands for many operations."""
    if _is_composite(equation):
        return type(equation.params["_prim"]).__name__
    return equation.primitive.name


def is_call_of(equation: JaxprEqn, function: str, folder: Path = _JAX) -> bool:
    """Whether it calls that jitted function of the folder's, and not a user's of the same name."""
    if equation.primitive.name != "jit" or equation.params["name"] != function:
        return False
    if len(equation.outvars) != 1 or not equation.invars:  # A transform has rewritten it.
        return False
    return comes_from(equation.params["jaxpr"], function, folder)


def is_a_softmax(equation: JaxprEqn) -> bool:
    """Newer releases give it a custom derivative, which is that of its body."""
    is_custom = equation.primitive.name == "custom_jvp_call"
    return is_custom and comes_from(equation.params["call_jaxpr"], "_softmax")


def source_of_call(equation: JaxprEqn) -> str | None:
    """The name and the line of the function that it calls."""
    program = inner_program(equation)
    return jaxpr_of(program).debug_info.func_src_info if program else None


def is_from_jax(program: ClosedJaxpr) -> bool:
    return Path(jaxpr_of(program).debug_info.func_filename or "").is_relative_to(_JAX)


def comes_from(program: ClosedJaxpr, function: str, folder: Path = _JAX) -> bool:
    source = jaxpr_of(program).debug_info
    file = Path(source.func_filename or "")
    return source.func_name == function and file.is_relative_to(folder)


def custom_derivative(equation: JaxprEqn) -> Literal["jvp", "vjp"] | None:
    has_rules = _is_composite(equation) and name_of(equation) not in _WITHOUT_RULES
    return _CUSTOM.get(name_of(equation), "jvp" if has_rules else None)


def has_a_rule_for_values(equation: JaxprEqn) -> bool:
    """Whether a user's rule in it gives its values under a derivative, which may then differ."""
    if custom_derivative(equation):
        rule = equation.params.get("jvp_jaxpr_fun")  # That of `defjvps` is JAX's own too.
        if not rule or not Path(rule.debug_info.func_filename or "").is_relative_to(_JAX):
            return True
    program = inner_program(equation)
    return any(map(has_a_rule_for_values, jaxpr_of(program).eqns if program else ()))


def _is_composite(equation: JaxprEqn) -> bool:
    """Whether it is an operation that has its own derivative, and expands into primitives."""
    return equation.primitive.name == "call_hi_primitive"


def bind(equation: JaxprEqn, operands: Sequence[Any], params: Any = None) -> list[jax.Array]:
    """On the caller's mesh, which need not be that of the trace."""
    primitive, mesh = equation.primitive, get_abstract_mesh()
    params = equation.params if params is None else params
    with equation.ctx.manager:
        if get_abstract_mesh() != mesh and primitive.name != "sharding_constraint":
            params = params | {name: None for name in PLACEMENTS if name in params}
        with use_abstract_mesh(mesh):
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """JAX computes at once and on no mesh, even while it traces a program."""
    with jax.core.eval_context(), use_abstract_mesh(AbstractMesh((), ())):
        yield


def bind_with(
    equation: JaxprEqn, operands: Sequence[Any], places: Sequence[int], *others: Any
) -> list[jax.Array]:
    """With `others` for the operands at those `places`."""
    given = dict(zip(places, others))
    return list(bind(equation, [given.get(i, operand) for i, operand in enumerate(operands)]))


def inner_program(equation: JaxprEqn) -> ClosedJaxpr | None:
    """What a call runs once, on its operands."""
    name, params = name_of(equation), equation.params
    if name == "RematTraced":
        return params["_prim"].jaxpr
    if _is_composite(equation) and name != "Scan3":
        operation = params["_prim"]
        types = jax.tree.unflatten(operation.in_tree, types_of(equation.invars))
        return jax.make_jaxpr(operation.expand)(*types)
    if name in _CALLS or name in _CUSTOM:
        return params.get("jaxpr") or params["call_jaxpr"]
    return None


@dataclass(frozen=True)
class Roles:
    """Each operand of a `scan` is "fixed", "carried" or "stacked"."""

    roles: tuple[str, ...]

    def of_role(self, role: str, operands: Sequence[T]) -> list[T]:
        return [operand for operand, own in zip(operands, self.roles) if own == role]

    def arranged(self, operands: Sequence[T], carry: Sequence[T], rows: Sequence[T]) -> list[T]:
        """The body's arguments: the fixed `operands`, the carry, and a row of each stack."""
        varying = {"carried": iter(carry), "stacked": iter(rows)}
        return [
            a if role == "fixed" else next(varying[role]) for a, role in zip(operands, self.roles)
        ]


@dataclass(frozen=True)
class Loop(Roles):
    body: ClosedJaxpr
    length: int
    reverse: bool
    by_reference: bool  # Whether the body changes its carries in place, and does not return them.

    def step(
        self, operands: Sequence[jax.Array], carry: Sequence[Any], rows: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The next carry, and a row of each result."""
        carry = [jax.new_ref(value) for value in carry] if self.by_reference else carry
        jaxpr = jaxpr_of(self.body)
        results = jax.core.eval_jaxpr(
            jaxpr, self.body.consts, *self.arranged(operands, carry, rows)
        )
        if self.by_reference:
            return [reference[...] for reference in carry], results
        return results[: len(carry)], results[len(carry) :]

    def run(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        carry, stacks = self.of_role("carried", operands), self.of_role("stacked", operands)
        carry, results = lax.scan(
            lambda carry, rows: self.step(operands, carry, rows),
            carry,
            stacks,
            self.length,
            self.reverse,
        )
        return [*carry, *results]


def loop_of(equation: JaxprEqn) -> Loop | None:
    name, params = name_of(equation), equation.params
    if name == "Scan3":
        scan = params["_prim"]
        roles = tuple(
            "stacked" if is_stacked else "carried" if hasattr(v.aval, "inner_aval") else "fixed"
            for is_stacked, v in zip(scan.extensives, equation.invars)
        )
        return Loop(roles, scan.jaxpr, scan.length, scan.reverse, by_reference=True)
    if name != "scan":
        return None
    if "num_consts" in params:
        fixed, carried = params["num_consts"], params["num_carry"]
    else:  # Later releases of JAX.
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    stacked = len(equation.invars) - fixed - carried
    roles = ("fixed",) * fixed + ("carried",) * carried + ("stacked",) * stacked
    return Loop(roles, params["jaxpr"], params["length"], params["reverse"], by_reference=False)


def body_of(equation: JaxprEqn) -> ClosedJaxpr | None:
    """That of a call, or of a loop."""
    loop = loop_of(equation)
    return loop.body if loop else inner_program(equation)


def controls_in(program: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Its loops and its `cond`s, with those inside calls and each other, in the program's order."""
    for equation in jaxpr_of(program).eqns:
        if loop_of(equation) or equation.primitive.name == "cond":
            yield equation
        for inner in filter(None, [body_of(equation), *equation.params.get("branches", ())]):
            yield from controls_in(inner)


def constants_in(program: ClosedJaxpr) -> list[Any]:
    """Those of its calls and loops too."""
    constants = list(getattr(program, "consts", ()))
    for equation in jaxpr_of(program).eqns:
        if inner := body_of(equation):
            constants += constants_in(inner)
    return constants
