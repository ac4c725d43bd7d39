"""Feeds a `Stream`, and compares it with the whole call."""

import jax
import numpy as np

from jaxpad.streaming import Stream
from tests.support import assert_close


def feed(stream, x, frames, lengths, *args, axis=1, step=None, filler=np.nan):
    """Each item's valid frames, joined."""
    step, state, pieces = step or stream.step, stream.initial_state(), [[] for _ in lengths]
    x, lengths, start = np.moveaxis(x, axis, 1), np.array(lengths), 0
    while not np.all(stream.finished(state)):
        chunk = np.full((len(x), frames, *x.shape[2:]), filler, x.dtype)
        sizes = np.clip(lengths - start, 0, frames)
        for item, size in enumerate(sizes):
            chunk[item, :size] = x[item, start : start + size]
        state, y, valid = step(state, np.moveaxis(chunk, 1, axis), *args, sizes=sizes)
        for piece, own, is_valid in zip(
            pieces, np.moveaxis(np.asarray(y), axis, 1), np.asarray(valid)
        ):
            piece.append(own[is_valid])
        start += frames
    return [np.moveaxis(np.concatenate(piece), 0, axis - 1) for piece in pieces]


def assert_streams(f, x, frames, lengths, *args, axis=1, names_axis=True, tolerance=2e-5):
    chunk = np.take(x, range(frames), axis)
    stream = Stream(f, chunk, *args, axis=axis if names_axis else None)
    for item, (y, length) in enumerate(
        zip(feed(stream, x, frames, lengths, *args, axis=axis), lengths)
    ):
        assert_close(
            y, jax.jit(lambda x: f(x, *args))(np.take(x, range(length), axis))[item], tolerance
        )
    return stream


def takes(stream, length):
    """Whether a signal may end after so many frames."""
    try:
        stream.check_length(length)
    except ValueError:
        return False
    return True
