"""A rule for each kind of operation. A new primitive joins the rule of its kind."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # A rule enters `RULES` as it is defined.
    importlib.import_module(f"{__name__}.{_module.name}")
