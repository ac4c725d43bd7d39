"""Reads the manual's tables and recipes, so that tests run what users read."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np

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
