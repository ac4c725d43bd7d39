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
from tests import manual
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted(ROOT.glob("jaxpad/**/*.py"))
    if ">>>" in file.read_text("utf-8")
]
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.mark.parametrize(("page", "downloads"), [c for page in PAGES for c in manual.cases(page)])
def test_page(page, downloads):
    for target in re.findall(r"\]\(([\w/-]+\.\w+)[)#]", page.read_text("utf-8")):
        assert (page.parent / target).exists()
    if page.name != "other-models.md":  # It needs the zoo's environment, and runs there.
        manual.run(page, downloads)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    if name.startswith("jaxpad.nnx"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    names = {"jax": jax, "jnp": jnp, "jaxpad": jaxpad}
    tests = doctest.DocTestFinder().find(importlib.import_module(name), globs=names)
    assert any(test.examples for test in tests)
    for test in tests:
        manual.run_doctest(test)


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
