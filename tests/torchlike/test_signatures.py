import inspect
import pickle
import re

import pytest

from jaxpad import torchlike
from jaxpad.torchlike import functional

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

FAMILIES = re.compile(
    r"(pad|pool|conv_?transpose)(\dd|$)|^conv\dd|^(upsampl(e$|ing)|pixel|(un)?fold$|interpolate)"
    r"|^(grid_sample|affine_grid)$",
    re.IGNORECASE,
)
OLD = ["upsample", "upsampling", "pixelshuffle"]  # A deprecated function, and two modules.
CLASSES = [name for name in torchlike.__all__ if name != "functional"]


def positional(function):
    return [
        (p.name, p.default)
        for p in inspect.signature(function).parameters.values()
        if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in ("self", "parent", "name")
    ]


def torch_parameters(name):
    function = getattr(torch.nn.functional, name)
    if inspect.isbuiltin(function):  # It has no signature, but its docstring opens with one.
        arguments = re.search(r"\((input.*?)\)", function.__doc__, re.DOTALL)[1]
        function = eval(f"lambda {' '.join(arguments.split())}: None")
    elif positional(function) == []:  # It dispatches on return_indices.
        function = getattr(torch.nn.functional, f"{name}_with_indices")
    return positional(function)


def test_the_families_are_complete():
    def members(module):
        return {
            n
            for n in dir(module)
            if FAMILIES.search(n) and n not in OLD and not n.startswith(("_", "Lazy"))
        }

    assert set(CLASSES) == members(torch.nn) and len(CLASSES) == 48
    assert set(functional.__all__) == members(torch.nn.functional) and len(functional.__all__) == 42


@pytest.mark.parametrize("name", CLASSES)
def test_class(name):
    ours, theirs = getattr(torchlike, name), getattr(torch.nn, name)
    assert positional(ours) == positional(theirs)
    assert positional(ours.__call__) == positional(theirs.forward)
    layout = inspect.signature(ours).parameters["channels_first"]
    assert (layout.kind, layout.default) == (layout.KEYWORD_ONLY, True)


@pytest.mark.parametrize("name", functional.__all__)
def test_function(name):
    ours = getattr(functional, name)
    assert positional(ours) == torch_parameters(name)
    layout = inspect.signature(ours).parameters["channels_first"]
    assert (layout.kind, layout.default) == (layout.KEYWORD_ONLY, True)
    assert pickle.loads(pickle.dumps(ours)) is ours
