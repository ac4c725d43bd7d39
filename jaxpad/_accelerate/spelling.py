"""Undoes what `vmap` makes of a layer that is written for one item, as Equinox's are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxpad._plan.layout import with_lengths
from jaxpad._plan.lengths import is_symbolic
from jaxpad._program.read.calls import types_of

Atom = Var | Literal


def plainer(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Equations that give the same results. Those that nothing reads any more are left out."""
    makers: dict[int, JaxprEqn] = {}
    aliases: dict[int, Atom] = {}
    equations: list[JaxprEqn] = []
    for equation in jaxpr.eqns:
        if any(id(atom) in aliases for atom in equation.invars):
            equation = equation.replace(invars=[aliases.get(id(a), a) for a in equation.invars])
        if (source := _before_reshapes(equation, makers)) is not None:
            aliases[id(equation.outvars[0])] = source
        for each in _as_dense(equation, makers) or _with_lines(equation, makers) or [equation]:
            makers.update((id(variable), each) for variable in each.outvars)
            equations.append(each)

    was_read = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(equations):
        results = set(map(id, equation.outvars))
        if equation.effects or results & needed or not results & was_read:
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def _chain(atom: Atom, makers: dict[int, JaxprEqn], *names: str) -> Iterator[JaxprEqn]:
    """Backwards, for as long as a value comes from primitives of those names."""
    while (equation := makers.get(id(atom))) and equation.primitive.name in names:
        yield equation
        atom = equation.invars[0]


def _is_plain(*atoms: Atom) -> bool:
    return all(t.sharding.mesh.empty and not is_symbolic(*t.shape) for t in types_of(atoms))


def _before_reshapes(equation: JaxprEqn, makers: dict[int, JaxprEqn]) -> Atom | None:
    """A value that has been reshaped, and now has its shape again."""
    names = "reshape", "squeeze"
    if equation.primitive.name in names and _is_plain(*equation.outvars):
        for each in equation, *_chain(equation.invars[0], makers, *names):
            if each.params.get("dimensions") and each.primitive.name == "reshape":
                break
            if each.invars[0].aval == equation.outvars[0].aval:
                return each.invars[0]
    return None


def _as_dense(equation: JaxprEqn, makers: dict[int, JaxprEqn]) -> list[JaxprEqn]:
    """`weights @ x` with its outputs moved to the end is `x @ weights.T`."""
    product = equation.primitive.name == "transpose" and makers.get(id(equation.invars[0]))
    if not product or product.primitive.name != "dot_general":
        return []
    (weights, x), params = types_of(product.invars), product.params
    summed, batches = params["dimension_numbers"]
    moves_to_the_end = tuple(equation.params["permutation"]) == (*range(1, x.ndim), 0)
    if weights.ndim != 2 or len(summed[0]) != 1 or any(batches) or not moves_to_the_end:
        return []
    if not _is_plain(*product.invars):
        return []
    precision = params["precision"]
    swapped = params | {
        "dimension_numbers": (summed[::-1], batches),
        "precision": precision[::-1] if isinstance(precision, tuple) else precision,
    }
    return [product.replace(invars=product.invars[::-1], outvars=equation.outvars, params=swapped)]


def _with_lines(equation: JaxprEqn, makers: dict[int, JaxprEqn]) -> list[JaxprEqn]:
    """A scale or a shift that has been spread over the grid is left to be broadcast."""
    if equation.primitive.name not in ("add", "mul"):
        return []
    for place, atom in enumerate(equation.invars):
        chain = list(_chain(atom, makers, "broadcast_in_dim"))
        if not chain or equation.invars[1 - place].aval != equation.outvars[0].aval:
            continue
        source, spread = types_of([chain[-1].invars[0], atom])
        dims: Sequence[int] = range(source.ndim)
        for each in reversed(chain):
            dims = [each.params["broadcast_dimensions"][dim] for dim in dims]
        shape = with_lengths([1] * spread.ndim, zip(dims, source.shape))
        if source.ndim and _is_plain(atom, *equation.outvars) and shape != spread.shape:
            params = chain[0].params | {"shape": shape, "broadcast_dimensions": tuple(dims)}
            line = Var(spread.update(shape=shape))
            narrow = chain[0].replace(invars=chain[-1].invars, outvars=[line], params=params)
            operands = [*equation.invars[:place], *narrow.outvars, *equation.invars[place + 1 :]]
            return [narrow, equation.replace(invars=operands)]
    return []
