"""Imports the libraries that the manual speaks of, at the versions that it states."""

import importlib
import os
import warnings

os.environ["KERAS_BACKEND"] = "jax"


def load(name, version):
    with warnings.catch_warnings(action="ignore"):
        library = importlib.import_module(name)
    assert library.__version__.startswith(version)
    return library
