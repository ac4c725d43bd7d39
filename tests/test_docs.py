"""Runs every example in the manual and in the docstrings."""

import doctest
import importlib
import inspect
import operator
import re

import jax
import jax.numpy as jnp
import pytest

import jaxpad
import jaxpad.linen
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("jaxpad/**/*.py"))
    if ">>>" in file.read_text("utf-8")
]
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


pytestmark = pytest.mark.usefixtures("default_promotion")


def run_doctest(test):
    assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0


def page_cases(page):
    """The code that downloads a model runs only in a second case."""
    text = page.read_text("utf-8")
    # ONNX is installed with PyTorch.
    marks = [pytest.mark.torch] if re.search("^import (torch|onnx)$", text, re.M) else []
    yield pytest.param(page, False, id=page.name, marks=marks)
    if "hf_hub_download" in text:
        yield pytest.param(
            page, True, id=f"{page.name}, whole", marks=[*marks, pytest.mark.download]
        )


@pytest.mark.parametrize(("page", "downloads"), [c for page in PAGES for c in page_cases(page)])
def test_page(page, downloads):
    text, names = page.read_text("utf-8"), {}
    for target in re.findall(r"\]\(([\w/-]+\.\w+)[)#]", text):
        assert (page.parent / target).exists()
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        assert language in ("python", "pycon", "sh")
        if "hf_hub_download" in code and not downloads:
            continue
        if "import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            run_doctest(test)
            names = test.globs


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    if name.startswith("jaxpad.nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    names = {"jax": jax, "jnp": jnp, "jaxpad": jaxpad}
    tests = doctest.DocTestFinder().find(importlib.import_module(name), globs=names)
    assert any(test.examples for test in tests)
    for test in tests:
        run_doctest(test)


def test_the_reference_has_every_signature():
    rows = re.findall(r"^\| (`[a-z].*?) \| `(\(.*\))` \|$", REFERENCE, re.M)
    listed = {name: text for names, text in rows for name in re.findall("`(.*?)`", names)}
    public = [name for name in jaxpad.__all__ if callable(getattr(jaxpad, name))]
    for module in "streaming", "ragged", "tiling", "initializers":
        public += [f"{module}.{name}" for name in getattr(jaxpad, module).__all__ if name.islower()]
    public.append("streaming.Stream")
    assert listed == {name: plain_signature(operator.attrgetter(name)(jaxpad)) for name in public}
    assert [name for name in jaxpad.linen.__all__ if f"`{name}`" not in REFERENCE] == []


def plain_signature(function):
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "channels_first"
    ]
    return re.sub("<function .*>", "...", str(inspect.Signature(parameters)))
