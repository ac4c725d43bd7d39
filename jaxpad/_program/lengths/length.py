"""A number that depends on the sizes of the input. JAX takes it as a dimension."""

from __future__ import annotations

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partialmethod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import jax
from jax.extend.core import Primitive

from jaxpad._plan.lengths import ItemLength, larger

if TYPE_CHECKING:
    from jaxpad._program.lengths.domain import Domain

T = TypeVar("T")
Size: TypeAlias = "int | Length"
Values: TypeAlias = Any  # Ints, or arrays of them from NumPy or from JAX.

_OPERATIONS: dict[str, Callable[[Values, Values], Values]] = {
    "*": operator.mul,
    "//": lambda a, b: a // (b + (b == 0)),
    "max": larger,
}


@dataclass(eq=False)
class Atom:
    """The size of an axis, which has no operands, or one of the `_OPERATIONS`."""

    name: str
    operands: tuple[Size, ...]
    axes: frozenset[int]

    def at(self, sizes: Sequence[Values], found: dict[Atom, Values]) -> Values:
        if not self.operands:
            return sizes[min(self.axes)]
        if self not in found:
            found[self] = _OPERATIONS[self.name](*(at(n, sizes, found) for n in self.operands))
        return found[self]

    def __repr__(self) -> str:
        return f"{self.name}{self.operands}" if self.operands else self.name


class Length(ItemLength):
    """A sum of multiples of atoms, and of an `offset`. Its domain answers its comparisons."""

    __array_priority__ = 1000  # NumPy then leaves an operation with an array to this class.

    def __init__(self, domain: Domain, terms: Mapping[Atom, int], offset: int = 0) -> None:
        self.domain, self.terms, self.offset = domain, terms, offset

    @cached_property
    def key(self) -> Hashable:
        """Equal for equal formulas. `==` would ask the domain."""
        return self.offset, frozenset(self.terms.items())

    @cached_property
    def axes(self) -> frozenset[int]:
        return frozenset().union(*(atom.axes for atom in self.terms))

    def __repr__(self) -> str:
        terms = [f"{n}*{atom}" if n != 1 else repr(atom) for atom, n in self.terms.items()]
        return " + ".join([*terms, str(self.offset)] if self.offset else terms)

    @cached_property
    def _hash(self) -> int:
        return hash(("a length", at(self, self.domain.witness)))

    def __hash__(self) -> int:
        return self._hash

    def dimension_as_value(self, for_a_double: bool = False) -> jax.Array:
        """JAX takes any object with this method as a symbolic dimension.

        `for_a_double` notes that an int would have gone into Python's own floats, not an array.
        """
        if for_a_double and max(map(abs, self.domain.extremes(self))) >= 2**31:
            raise OverflowError(f"{self} may not fit int32, so it needs a real int")
        return _length_p.bind(monomials=(Monomial(1, ((self, 1),)),), for_a_double=for_a_double)

    __jax_array__ = dimension_as_value

    def _as_size(self, other: object) -> Size | None:
        if isinstance(other, Length):
            return other if other.domain is self.domain else None
        is_a_scalar = not isinstance(other, jax.core.Tracer) and getattr(other, "shape", ()) == ()
        is_whole = isinstance(other, int) or getattr(other, "dtype", float) in ("int32", "int64")
        return operator.index(other) if is_a_scalar and is_whole else None  # type: ignore[arg-type]

    def _arithmetic(self, operation: Callable[..., Any], other: object, order: int = 1) -> Any:
        """With anything but a whole number, it is an array."""
        if (size := self._as_size(other)) is not None and operation in _ON_SIZES:
            return _ON_SIZES[operation](*(self, size)[::order])
        gives_a_float = size is None or operation is operator.truediv
        value = self.dimension_as_value(gives_a_float and isinstance(other, numbers.Real | Length))
        return operation(*(value, other)[::order])

    __add__ = __radd__ = partialmethod(_arithmetic, operator.add)
    __mul__ = __rmul__ = partialmethod(_arithmetic, operator.mul)
    __sub__ = partialmethod(_arithmetic, operator.sub)
    __rsub__ = partialmethod(_arithmetic, operator.sub, order=-1)
    __floordiv__ = partialmethod(_arithmetic, operator.floordiv)
    __rfloordiv__ = partialmethod(_arithmetic, operator.floordiv, order=-1)
    __mod__ = partialmethod(_arithmetic, operator.mod)
    __rmod__ = partialmethod(_arithmetic, operator.mod, order=-1)
    __truediv__ = partialmethod(_arithmetic, operator.truediv)
    __rtruediv__ = partialmethod(_arithmetic, operator.truediv, order=-1)
    __rpow__ = partialmethod(_arithmetic, operator.pow, order=-1)

    def __pow__(self, power: float) -> Any:
        is_whole = isinstance(power, int) and power >= 0
        return math.prod([self] * int(power)) if is_whole else self._arithmetic(operator.pow, power)  # type: ignore[list-item]

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[Size, Size]:
        """`jnp.pad` counts its wraps so, and needs an int."""
        return (0, other) if 0 <= other < self else (other // self, other % self)

    def __neg__(self) -> Size:
        return _scaled(self, -1)

    def __abs__(self) -> Size:
        return self.max(-self)

    def max(self, other: Size) -> Size:
        excess = self - other
        least, most = self.domain.extremes(excess)
        if least >= 0 or most <= 0:
            return self if least >= 0 else other
        return other + self.domain.atom("max", excess, 0)

    def min(self, other: Size) -> Size:
        return self + other - self.max(other)

    rmax, rmin = max, min

    def __eq__(self, other: object) -> bool:
        size = int(other) if isinstance(other, float) and other.is_integer() else other
        if isinstance(other, Length) and self.key == other.key:
            return True
        return (size := self._as_size(size)) is not None and self.domain.is_zero(self - size)

    def __bool__(self) -> bool:
        return self != 0

    def _is_at_least(self, other: object, sign: int, is_strict: bool) -> Any:
        if isinstance(other, numbers.Real):
            limit = sign * float(other)
            bound = math.floor(limit) + 1 if is_strict else math.ceil(limit)
            return self.domain.is_at_least_zero(sign * self - bound)
        excess = sign * (self - other) - is_strict
        return self.domain.is_at_least_zero(excess) if isinstance(excess, Length) else excess >= 0

    __ge__ = partialmethod(_is_at_least, sign=1, is_strict=False)
    __gt__ = partialmethod(_is_at_least, sign=1, is_strict=True)
    __le__ = partialmethod(_is_at_least, sign=-1, is_strict=False)
    __lt__ = partialmethod(_is_at_least, sign=-1, is_strict=True)


def _scaled(size: Size, factor: int) -> Size:
    if not isinstance(size, Length) or not factor:
        return size * factor if factor else 0
    terms = {atom: n * factor for atom, n in size.terms.items()}
    return Length(size.domain, terms, size.offset * factor)


def _sum(a: Size, b: Size) -> Size:
    if not isinstance(a, Length):
        return _sum(b, a) if isinstance(b, Length) else a + b
    if not isinstance(b, Length):
        return Length(a.domain, a.terms, a.offset + b) if b else a
    sums = {atom: a.terms.get(atom, 0) + b.terms.get(atom, 0) for atom in {**a.terms, **b.terms}}
    terms = {atom: n for atom, n in sums.items() if n}
    return Length(a.domain, terms, a.offset + b.offset) if terms else a.offset + b.offset


def _product(a: Length, b: Size) -> Size:
    if not isinstance(b, Length):
        return _scaled(a, b)
    first, second = _content(a), _content(b)
    return a.domain.atom("*", a // first, b // second) * (first * second)


def _content(length: Length) -> int:
    """The largest int that divides it, with the sign of its first term."""
    sign = 1 if next(iter(length.terms.values())) > 0 else -1
    return sign * math.gcd(length.offset, *length.terms.values())


def factors_of(size: Size) -> tuple[int, list[Length]]:
    if not isinstance(size, Length):
        return size, []
    content = _content(size)
    (atom, *others), rest = size.terms, size // content
    if others or size.offset or atom.name != "*":
        return content, [rest]
    return content, [factor for operand in atom.operands for factor in factors_of(operand)[1]]


def _cancelled(a: Size, b: Length) -> Size | None:
    """The quotient, if `b` is a factor of `a`, as it is for the -1 of a reshape."""
    (ours, left), (theirs, divisors) = factors_of(a), factors_of(b)
    for divisor in divisors:
        if divisor.key not in (keys := [factor.key for factor in left]):
            return None
        del left[keys.index(divisor.key)]
    return None if ours % theirs else math.prod(left, start=ours // theirs)  # type: ignore[type-var]


def _quotient(a: Size, b: Size) -> Size:
    if isinstance(b, Length):
        exact = _cancelled(a, b)
        return b.domain.atom("//", a, b) if exact is None else exact
    assert isinstance(a, Length)
    whole = {atom: n // b for atom, n in a.terms.items() if n % b == 0}
    exact = _sum(Length(a.domain, whole) if whole else 0, a.offset // b)
    rest = a - exact * b
    return exact + (a.domain.atom("//", rest, b) if isinstance(rest, Length) else 0)


_ON_SIZES: dict[object, Callable[..., Size]] = {
    operator.add: _sum,
    operator.sub: lambda a, b: _sum(a, _scaled(b, -1)),
    operator.mul: _product,
    operator.floordiv: _quotient,
    operator.mod: lambda a, b: a - a // b * b,
}


def at(size: Size, sizes: Sequence[Values], found: dict[Atom, Values] | None = None) -> Values:
    """Its value where each axis has those `sizes`. `found` keeps that of each atom."""
    if not isinstance(size, Length):
        return size
    found = {} if found is None else found
    values = ((atom.at(sizes, found), n) for atom, n in size.terms.items())
    first, *others = (value if n == 1 else value * n for value, n in values)
    total = sum(others, first)
    return total + size.offset if size.offset else total


class Monomial(NamedTuple):
    """A number that a program takes from its lengths, as `2 * n` and `n ** -0.5` are."""

    coefficient: float
    powers: tuple[tuple[Size, float], ...]


_length_p = Primitive("jaxpad_length")
_length_p.def_abstract_eval(lambda **_: jax.typeof(1))


def substituted(value: T, change: Callable[[Length], object]) -> T:
    """An equation's parameters, or one of jaxpad's plans, with each `Length` changed."""
    changed: Any = value
    if isinstance(value, Length):
        changed = change(value)
    elif isinstance(value, dict):
        changed = {name: substituted(entry, change) for name, entry in value.items()}
    elif type(value) in (tuple, list):
        changed = type(changed)(substituted(entry, change) for entry in changed)
    elif is_a_plan(value):
        changed = type(changed)(**substituted(fields_of(value), change))
    return changed


def lengths_in(value: object) -> list[Length]:
    if isinstance(value, dict) or is_a_plan(value):
        value = list((value if isinstance(value, dict) else fields_of(value)).values())
    if isinstance(value, tuple | list):
        return [length for entry in value for length in lengths_in(entry)]
    return [value] if isinstance(value, Length) else []


def is_a_plan(value: object) -> bool:
    return type(value).__module__.startswith("jaxpad._plan")


def fields_of(plan: Any) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
