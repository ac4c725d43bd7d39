"""A program that is run in pieces would drop an effect, or show it filler."""

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

from jaxpad._program import calls
from jaxpad._program.graph import Fault, Node
from jaxpad._program.walk import Sources

_EFFECTS = ("check", "debug_callback", "debug_print", "io_callback")


def refuse_effects(program: ClosedJaxpr | Jaxpr, sources: Sources = ()) -> None:
    for equation in calls.jaxpr_of(program).eqns:
        name, here = equation.primitive.name, (*sources, equation.source_info)
        if name in _EFFECTS:
            raise Fault(
                "is an effect, which a piece of the input cannot have in place of the whole",
                Node(name, (), np.dtype(bool), sources=here),
                "return the value from f, and check or print it outside",
            )
        if equation.effects:
            body = calls.body_of(equation)
            for inner in jaxprs_in_params(equation.params) if body is None else [body]:
                refuse_effects(inner, here)
