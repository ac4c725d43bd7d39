"""Shows how busy the inner loops of the kernels keep the multipliers of some ARM cores.

It needs Debian's g++-aarch64-linux-gnu and llvm-mca 17 or later, which LLVM_MCA may name. These are
llvm-mca's models of the cores, with every load in the first cache. They are not times.
"""

import os
import re
import subprocess
from pathlib import Path

KERNELS = Path(__file__).parent.parent / "jaxpad/_native/kernels"
COMPILE = "aarch64-linux-gnu-g++ -std=c++17 -O2 -DNDEBUG -ffp-contract=fast -fno-strict-aliasing"
MULTIPLIERS = {"neoverse-n1": 2, "neoverse-v1": 4, "neoverse-v2": 4}  # Graviton 2, 3 and 4.
# The file of each loop, and the products in one turn of it.
LOOPS = {
    "matrix tile, 5 rows of 4 vectors": ("tile.cc", 5 * 4 * 4),
    "matrix tile, 7 rows of 3 vectors": ("tile.cc", 7 * 3 * 4),
    "depthwise, 3 taps": ("depthwise.cc", 8 * 2 * 3),
    "depthwise, 5 taps": ("depthwise.cc", 8 * 2 * 5),
    "depthwise, 7 taps": ("depthwise.cc", 8 * 2 * 7),
}


def output_of(*command: str, given: str = "") -> str:
    return subprocess.check_output(command, input=given, text=True)


def shortest_loop(assembly: str, products: int) -> str:
    """Of those with so many products. A depthwise loop is longer at a stride of 2."""
    blocks = re.split(r"^.*\.L\d+:?$", assembly, flags=re.M)
    loop = min((block for block in blocks if block.count("fmla") == products), key=len)
    return "\n".join(re.findall(r"^\t[a-z].*", loop, flags=re.M))


def busy_share(loop: str, core: str) -> float:
    analyzer = os.getenv("LLVM_MCA", "llvm-mca")
    report = output_of(analyzer, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100", given=loop)
    (cycles,) = re.findall(r"Total Cycles: +(\d+)", report)
    return 100 * loop.count("fmla") / MULTIPLIERS[core] / int(cycles)


def main() -> None:
    assemblies = {
        file: output_of(*COMPILE.split(), "-S", "-o", "-", str(KERNELS / file))
        for file in {file for file, _ in LOOPS.values()}
    }
    print("| loop |", " | ".join(MULTIPLIERS), "|\n| --- |" + " ---: |" * len(MULTIPLIERS))
    for title, (file, products) in LOOPS.items():
        loop = shortest_loop(assemblies[file], products)
        print(f"| {title} |", *(f"{busy_share(loop, core):.0%} |" for core in MULTIPLIERS))


if __name__ == "__main__":
    main()
