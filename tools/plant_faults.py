"""Plants the faults of faults.toml, one at a time, and sees that the quick tests catch each.

No file is changed. This module is also a plugin of pytest, which imports one module with its fault.
"""

import argparse
import importlib.machinery
import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import CodeType
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
VARIABLE = "JAXPAD_PLANTED_FAULT"
# The folders of tests/ that use the reader. Those of a fault's own part run first.
FOLDERS = "program", "streaming", "tiling", "ragged", "accelerate", "releases"


class Fault(NamedTuple):
    file: str
    old: str
    new: str

    @property
    def path(self) -> Path:
        return ROOT / "jaxpad" / self.file

    def planted(self) -> str:
        source = self.path.read_text("utf-8")
        if (count := source.count(self.old)) != 1:
            raise SystemExit(f"{self.file} has {self.old!r} {count} times; mend faults.toml")
        return source.replace(self.old, self.new)


FAULTS = {
    name: Fault(**fields)
    for name, fields in tomllib.loads((ROOT / "tools/faults.toml").read_text("utf-8")).items()
}


class Planter(importlib.machinery.SourceFileLoader):
    def __init__(self, fault: Fault) -> None:
        module = f"jaxpad.{fault.file.removesuffix('.py').replace('/', '.')}"
        super().__init__(module, str(fault.path))
        self.fault = fault

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name == self.name else None

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.fault.planted(), self.path, "exec")


def catcher_of(name: str, options: list[str]) -> str | None:
    """The first test that fails."""
    own = FAULTS[name].file.split("/")[0].lstrip("_")
    folders = [f"tests/{folder}" for folder in dict.fromkeys([own, *FOLDERS])]
    command = [sys.executable, "-m", "pytest", "-p", "tools.plant_faults", "-xq", "--tb=no"]
    run = subprocess.run(
        [*command, *(options or folders)],
        cwd=ROOT,
        env=os.environ | {VARIABLE: name},
        capture_output=True,
        text=True,
    )
    if run.returncode == 0:
        return None
    if not (failure := re.search(r"^FAILED (.*?\S)(?: - .*)?$", run.stdout, re.MULTILINE)):
        raise SystemExit(
            f"the tests did not run with the fault {name!r}:\n{run.stdout}{run.stderr}"
        )
    return failure[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--only", default="", help="a pattern for the faults' names or files")
    arguments, options = parser.parse_known_args()
    names = [n for n, fault in FAULTS.items() if re.search(arguments.only, f"{fault.file} {n}")]
    if not names:
        raise SystemExit(f"--only {arguments.only!r} matches no fault; see faults.toml")
    missed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, catcher in zip(names, pool.map(partial(catcher_of, options=options), names)):
            print(f"{name}: {catcher or 'NOT CAUGHT'}", flush=True)
            missed += catcher is None
    print(f"{len(names) - missed} of {len(names)} faults were caught.")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
elif VARIABLE in os.environ:
    sys.meta_path.insert(0, Planter(FAULTS[os.environ[VARIABLE]]))
