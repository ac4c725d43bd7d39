import numpy as np
import pytest

from jaxpad import paddlelike
from tests.support import REFERENCE_CASES, assert_close, normal

pytestmark = pytest.mark.usefixtures("path")

NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@pytest.mark.parametrize("case", REFERENCE_CASES["paddle_pad"]["cases"])
def test_reference_cases(case):
    x, padding, options = normal(case["shape"]), case["padding"], case["options"]
    call = getattr(paddlelike, case["call"])
    y = call(x, padding, **options) if case["call"] == "pad" else call(padding, **options)(x)
    widths = [(0, 0)] * 2 + list(np.resize(padding, (x.ndim - 2, 2))[::-1])
    if mode := NUMPY_MODES.get(options.get("mode")):
        expected = np.pad(x, widths, mode)
    else:
        expected = np.pad(x, widths, constant_values=options.get("value", 0))
    assert list(y.shape) == case["output_shape"]
    assert_close(y, expected)


@pytest.mark.parametrize("data_format", ["NCL", "NLC", "NCHW", "nhwc", "NCDHW", "NDHWC"])
def test_a_pair_per_spatial_axis_starts_with_the_last(data_format):
    rank = len(data_format) - 2
    x, flat = normal((3,) * (rank + 2)), [1, 2, 0, 1, 2, 0][: 2 * rank]
    widths = [(0, 0), *[(2, 0), (0, 1), (1, 2)][-rank:]]
    widths.insert(data_format.upper().index("C"), (0, 0))
    layer = getattr(paddlelike, f"Pad{rank}D")(flat, "reflect", data_format=data_format)
    assert_close(layer(x), np.pad(x, widths, "reflect"))
    assert_close(paddlelike.pad(x, np.array(flat), "reflect", data_format=data_format), layer(x))


@pytest.mark.parametrize(
    ("flat", "options", "widths"),
    [
        ([1, 0, 0, 0, 0, 0, 0, 2], {"data_format": "NHWC"}, [(1, 0), (0, 0), (0, 0), (0, 2)]),
        ([1, 0, 0, 0, 0, 0, 0, 2], {"pad_from_left_axis": False}, [(0, 2), (0, 0), (0, 0), (1, 0)]),
        ([1, 2], {"data_format": "NHWC"}, [(0, 0), (0, 0), (0, 0), (1, 2)]),
        ([1, 2, 0, 0, 3, 0], {}, [(0, 0), (3, 0), (0, 0), (1, 2)]),
    ],
)
def test_other_lengths(flat, options, widths):
    x = normal((2, 3, 4, 5))
    assert_close(paddlelike.pad(x, flat, **options), np.pad(x, widths))
    with pytest.raises(ValueError, match="pad: mode 'reflect' needs"):
        paddlelike.pad(x, flat, "reflect", **options)


@pytest.mark.parametrize(
    ("mode", "expected"), [("circular", [3, 4, 1, 2]), ("reflect", [3, 4, 3, 2])]
)
def test_pads_before_it_crops(variant, mode, expected):
    assert_close(
        variant(paddlelike.Pad1D([-2, 2], mode))(np.array([[[1, 2, 3, 4]]])), np.array([[expected]])
    )
