"""How the examples check themselves."""

import numpy as np
from jax.typing import ArrayLike


def require_match(subject: str, ours: ArrayLike, theirs: ArrayLike, tolerance: float) -> None:
    """Prints the largest error relative to the largest value, and exits with 1 past `tolerance`."""
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        raise SystemExit(f"{subject}: MISMATCH, shape {ours.shape} for {theirs.shape}")
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    if not error <= tolerance:
        raise SystemExit(f"{subject}: MISMATCH, relative error {error:.1e} past {tolerance:.0e}")
    print(f"{subject}: match, relative error {error:.1e}")
