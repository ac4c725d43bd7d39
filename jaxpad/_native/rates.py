"""The constants of cycles.py. Most are cycles for one vector. tools/fit_planner.py fits them."""

from typing import NamedTuple


class Rates(NamedTuple):
    """The defaults were fitted on a Xeon and an EPYC with AVX-512."""

    product: float = 0.68
    narrow: float = 1.5  # A tile that is one vector wide takes this much longer.
    wait: float = 1.8  # For a line of a panel to arrive.
    sum: float = 1  # To store a result.
    tail: float = 0.5  # To copy a pixel that does not fill its vector.
    segment: float = 4  # To start one.
    tile: float = 11  # Likewise.
    scale: float = 1.3  # A depthwise product.
    unaligned: float = 1.1  # A product in the planes.
    load: float = 2.5  # From the planes.
    read: float = 10  # From memory.
    piece: float = 1.3  # The vectors that it costs to skip the other channels of a pixel.
    run: float = 6.5  # To start on a channel's line, when channels are first.
    jump: float = 1000  # To start on a stretch of memory, which the CPU could not foresee.
    turn: float = 8  # Between channels last and channels first.
    pack: float = 22  # Weights from memory.
    fetch: float = 12  # Those that were packed before.
    start: float = 25  # Each run of those weights.
    point: float = 10  # Pixels, through one of Winograd's transforms.
    spread: float = 4.3  # Weights, likewise.
    add: float = 6  # A part of a gradient to the others.
    line: float = 150  # For each line, however short.
    box: float = 500  # For each box, however small.
    cache: float = 200_000  # Each doubling past so many floats slows a task
    spill: float = 0.17  # by this share.
    uneven: float = 0.16  # The tasks by which the last thread is late.


# On an EPYC (Zen 3).
_AVX2 = Rates(
    product=1.2,
    narrow=1.4,
    wait=2.3,
    sum=0.89,
    tail=10,
    segment=5,
    tile=10,
    scale=2,
    unaligned=1.6,
    load=3,
    read=6.3,
    piece=3.3,
    run=3.7,
    jump=300,
    turn=23,
    pack=16,
    start=26,
    point=13,
    spread=12,
    add=5.6,
    line=59,
    box=450,
    cache=80_000,
    spill=0.07,
    uneven=0.078,
)
BY_LEVEL = {"baseline": Rates(), "avx2": _AVX2, "avx512": Rates()}
