"""The operations as NumPy loops, sharing no code with the package.

Arrays are (*batch, *spatial, channels). Results are float64 and come with their pullbacks.
"""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

HALF = Fraction(1, 2)


def _pad_axis(x, axis, before, after, mode, value):
    length = x.shape[axis]
    if mode == "wrap":  # It crops first.
        x = x.take(range(max(-before, 0), length + min(after, 0)), axis)
        before, after, length = max(before, 0), max(after, 0), x.shape[axis]
    margin = abs(before) + abs(after)
    widths = [(0, 0)] * x.ndim
    widths[axis] = (margin, margin)
    wide = np.pad(x, widths, mode, **({"constant_values": value} if mode == "constant" else {}))
    return wide.take(range(margin - before, margin + length + after), axis)


def pad(x, amounts, modes, value=0):
    sources = np.arange(x.size).reshape(x.shape)
    for i, ((before, after), mode) in enumerate(zip(amounts, modes)):
        sources = _pad_axis(sources, i - len(amounts) - 1, before, after, mode, x.size)

    def pullback(cotangent):
        sums = np.bincount(sources.ravel(), cotangent.ravel(), x.size + 1).astype(float)
        return sums[:-1].reshape(x.shape), sums[-1]

    return np.append(x, np.asarray(value))[sources], pullback


class Cell(NamedTuple):
    positions: list[int]
    taps: int  # With the padding.


def sliding_cells(length, size, stride, padding, dilation=1, ceil_mode=False):
    extent = dilation * (size - 1) + 1
    total = max((math.ceil(length / stride) - 1) * stride + extent - length, 0)
    before, after = {
        "VALID": (0, 0),
        "SAME": (total // 2, total - total // 2),
        "SAME_LOWER": (total - total // 2, total // 2),
        "CAUSAL": (extent - 1, 0),
    }.get(padding, padding)
    cells = []
    for start in itertools.count(-before, stride):
        excess = start + extent - length - after
        if excess > 0 and not (ceil_mode and excess < stride and start < length):
            return cells
        taps = [p for p in range(start, start + extent, dilation) if p < length + after]
        cells.append(Cell([p for p in taps if 0 <= p < length], len(taps)))


def adaptive_cells(length, count):
    bins = [range(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
    return [Cell(list(positions), len(positions)) for positions in bins]


def fractional_starts(length, size, count, sample):
    step, u = np.float32(length - size) / np.float32(max(count - 1, 1)), np.float32(sample)
    starts = [int((np.float32(i) + u) * step) - int(u * step) for i in range(count - 1)]
    return [*starts, length - size]


# A reducer maps a window's values and its number of taps to the result and its slopes.
def maximum(values, taps):
    nans = np.flatnonzero(np.isnan(values))
    winner = nans[-1] if len(nans) else np.argmax(values)
    return values[winner], np.arange(len(values)) == winner


def minimum(values, taps):
    result, slopes = maximum(-values, taps)
    return -result, slopes


def mean(count_pad=False, divisor=None):
    def reducer(values, taps):
        count = divisor or (taps if count_pad else len(values))
        return values.sum() / count, np.full(len(values), 1 / count)

    return reducer


def norm(p):
    def reducer(values, taps):
        if p == np.inf:
            result, slopes = maximum(abs(values), taps)
            return result, slopes * np.sign(values)
        result = (abs(values) ** p).sum() ** (1 / p)
        slopes = [np.sign(v) * (abs(v) / result) ** (p - 1) if v else 0 for v in values]
        return result, np.array(slopes)

    return reducer


def pool(reducer, x, cells, mask=None):
    """Returns the results, the flat index of each one's steepest input, and the pullback."""
    batch, spatial = x.shape[: -len(cells) - 1], x.shape[-len(cells) - 1 : -1]
    y = np.zeros((*batch, *map(len, cells), x.shape[-1]))
    indices, terms = np.full(y.shape, -1), []
    for output in np.ndindex(y.shape):
        item, channel = output[: len(batch)], output[-1]
        window = [axis[i] for axis, i in zip(cells, output[len(batch) :])]
        places = itertools.product(*(cell.positions for cell in window))
        places = [place for place in places if mask is None or mask[(*item, *place)]]
        if places:
            inputs = [(*item, *place, channel) for place in places]
            values = np.array([x[i] for i in inputs], float)
            y[output], slopes = reducer(values, math.prod(cell.taps for cell in window))
            indices[output] = np.ravel_multi_index(places[np.argmax(slopes)], spatial)
            terms += [(output, i, slope) for i, slope in zip(inputs, slopes)]

    def pullback(cotangent):
        gradient = np.zeros(x.shape)
        for output, i, slope in terms:
            gradient[i] += slope * cotangent[output]
        return gradient

    return y, indices, pullback


def conv(x, kernel, strides, amounts, modes, dilations, groups):
    """`kernel` is (*window, in / groups, out)."""
    x, rank = np.asarray(x, float), len(strides)
    padded = pad(x, amounts, modes)[0]
    inputs, outputs = kernel.shape[-2], kernel.shape[-1] // groups
    extents = np.multiply(np.subtract(kernel.shape[:-2], 1), dilations) + 1
    counts = (np.subtract(padded.shape[-rank - 1 : -1], extents)) // strides + 1
    y = np.zeros((*x.shape[: -rank - 1], *counts, groups * outputs))
    for place, tap, group in itertools.product(
        np.ndindex(*counts), np.ndindex(kernel.shape[:-2]), range(groups)
    ):
        source = np.multiply(place, strides) + np.multiply(tap, dilations)
        ins, outs = (slice(group * n, (group + 1) * n) for n in (inputs, outputs))
        y[(..., *place, outs)] += padded[(..., *source, ins)] @ kernel[(*tap, slice(None), outs)]
    return y


def conv_transpose(x, weight, strides, crops, lengths, dilations, groups, wrap=False):
    """`weight` is PyTorch's (in, out / groups, *window). `crops` come off each axis's start."""
    rank, (inputs, outputs) = len(strides), weight.shape[:2]
    terms = []
    for place, tap in itertools.product(
        np.ndindex(x.shape[-rank - 1 : -1]), np.ndindex(weight.shape[2:])
    ):
        target = np.multiply(place, strides) + np.multiply(tap, dilations) - crops
        target = target % lengths if wrap else target
        if (target >= 0).all() and (target < lengths).all():
            for group in range(groups):
                ins = slice(group * inputs // groups, (group + 1) * inputs // groups)
                outs = slice(group * outputs, (group + 1) * outputs)
                terms.append(((..., *place, ins), (ins, slice(None), *tap), (..., *target, outs)))

    y = np.zeros((*x.shape[: -rank - 1], *lengths, groups * outputs))
    for i, w, o in terms:
        y[o] += x[i].astype(float) @ weight[w]

    def pullback(cotangent):
        dx, dw = np.zeros(x.shape), np.zeros(weight.shape)
        for i, w, o in terms:
            dx[i] += cotangent[o].astype(float) @ weight[w].T
            dw[w] += x[i].reshape(-1, inputs // groups).T @ cotangent[o].reshape(-1, outputs)
        return dx, dw

    return y, pullback


COORDINATES = {
    "half_pixel": lambda o, n, count, scale: (o + HALF) / scale - HALF,
    "half_pixel_symmetric": lambda o, n, count, scale: (
        (o + HALF - count * HALF) / scale + (n - 1) * HALF
    ),
    "pytorch_half_pixel": lambda o, n, count, scale: (count > 1) * ((o + HALF) / scale - HALF),
    "align_corners": lambda o, n, count, scale: Fraction(o * (n - 1), max(count - 1, 1)),
    "asymmetric": lambda o, n, count, scale: o / scale,
}
ROUNDINGS = {
    "round_prefer_ceil": lambda p: math.floor(p + HALF),
    "round_prefer_floor": lambda p: math.ceil(p - HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def _filter(d, method, a):
    if method == "linear":
        return max(1 - d, 0)
    if method == "lanczos":
        return np.sinc(d) * np.sinc(d / 3) if d < 3 else 0
    if d < 1:
        return (a + 2) * d**3 - (a + 3) * d**2 + 1
    return a * (d**3 - 5 * d**2 + 8 * d - 4) if d < 2 else 0


def resize_matrix(
    n, scale, method, coordinates, rounding, antialias, cubic_coefficient, exclude_outside
):
    """The weight of each input in each output. `scale` is a Fraction."""
    matrix, width = np.zeros((math.floor(n * scale), n)), max(1 / scale, 1) if antialias else 1
    for output, row in enumerate(matrix):
        position = COORDINATES[coordinates](output, n, len(matrix), scale)
        if method == "nearest":
            row[np.clip(ROUNDINGS[rounding](position), 0, n - 1)] = 1
            continue
        reach = 3 * max(width, 1 / scale)
        for i in range(math.floor(position - reach), math.ceil(position + reach)):
            if method == "area":
                weight = max(
                    min(i + HALF, position + HALF / scale) - max(i - HALF, position - HALF / scale),
                    0,
                )
            else:
                weight = _filter(float(abs(i - position) / width), method, cubic_coefficient)
            if 0 <= i < n or not exclude_outside:
                row[np.clip(i, 0, n - 1)] += float(weight)
    return matrix / matrix.sum(1, keepdims=True)
