"""What a program is being lowered for."""

from dataclasses import dataclass
from typing import NamedTuple

from jax.sharding import AbstractMesh


class SplitArgument(NamedTuple):
    """An argument of the program that lies on several devices."""

    shape: tuple[int, ...]
    splits: tuple[tuple[str, ...], ...]  # For each of its axes, the mesh axes that split it.
    mesh: AbstractMesh


@dataclass(frozen=True)
class Target:
    platform: str  # "cpu", "tpu", or "gpu" for any other.
    is_partitioned: bool = False  # Whether XLA may split any axis over devices.
    max_drops_nan: bool = False  # On a CPU, a reduction by `lax.max` can, from a large array.
    split_arguments: tuple[SplitArgument, ...] = ()

    @property
    def unrolled(self) -> int:
        """Past this many terms, a loop or a gather bounds the compile time.

        Both are slow on a TPU, and on a mesh they would collect a split axis on every device.
        """
        return 1024 if self.is_partitioned or self.platform == "tpu" else 32

    @property
    def is_one_cpu(self) -> bool:
        return self.platform == "cpu" and not self.is_partitioned
