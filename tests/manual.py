"""Reads the manual's tables and recipes, so that tests run what users read."""

import doctest
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpad
from tests.support import ROOT


def _text(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def rows(page, header):
    """The first code in each cell, for every row of the table whose header starts so."""
    (table,) = re.findall(rf"^\| {re.escape(header)} \|.*\n.*\n((?:\|.*\n)+)", _text(page), re.M)
    cells = [
        [re.search("`(.*?)`", cell) for cell in line.split(" | ")] for line in table.splitlines()
    ]
    return [tuple(code[1] for code in row if code) for row in cells]


def names(page, **others):
    """What the tables may use: jaxpad's functions, and those that the page defines."""
    result = {name: getattr(jaxpad, name) for name in jaxpad.__all__}
    result |= {"jax": jax, "jnp": jnp, "np": np, "jaxpad": jaxpad, **others}
    for code in re.findall(r"^```python\n(def .*?)^```", _text(page), re.M | re.S):
        exec(code, result)
    return result


def grid(code, **options):
    """Every combination of the options that `code` mentions, with the first value of the others."""
    values = [v if re.search(rf"\b{name}\b(?!=)", code) else v[:1] for name, v in options.items()]
    return [dict(zip(options, combination)) for combination in itertools.product(*values)]


def cases(page):
    """The code that downloads a model runs only in a second case."""
    text = page.read_text("utf-8")
    # ONNX is installed with PyTorch.
    marks = [pytest.mark.torch] if re.search("^import (torch|onnx)$", text, re.M) else []
    yield pytest.param(page, False, id=page.name, marks=marks)
    if "hf_hub_download" in text:
        marks = [*marks, pytest.mark.download]
        yield pytest.param(page, True, id=f"{page.name}, whole", marks=marks)


def run(page, downloads):
    """Runs the page's blocks of code in their order, and returns the names that they define."""
    defined = {}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        assert language in ("python", "pycon", "sh")
        if "hf_hub_download" in code and not downloads:
            continue
        if "import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        for module in re.findall(r"^import (dask|xarray)\b", code, re.M):
            pytest.importorskip(module)
        if language == "python":
            exec(compile(code, page, "exec"), defined)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, defined, page.name, str(page), 0)
            run_doctest(test)
            defined = test.globs
    return defined


def run_doctest(test):
    assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
