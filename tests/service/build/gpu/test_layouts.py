"""The layouts of inputs and outputs, against the subscripts that NVIDIA's documentation gives for each."""

import numpy as np
import pytest

from trtcache_service.build.gpu.layouts import LAYOUTS

SUBSCRIPTS = {
    **{f"CHW{k}": (lambda n, c, h, w, k=k: (n, c // k, h, w, c % k)) for k in (2, 4, 16, 32)},
    **dict.fromkeys(("HWC", "HWC8", "HWC16"), lambda n, c, h, w: (n, h, w, c)),
    **dict.fromkeys(("DHWC", "DHWC8"), lambda n, c, d, h, w: (n, d, h, w, c)),
    "CDHW32": lambda n, c, d, h, w: (n, c // 32, d, h, w, c % 32),
}


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"LINEAR"}))
def test_each_element_lies_where_tensorrt_looks_for_it(name):
    layout, shape = LAYOUTS[name], (2, 35, 3, 4, 5) if "D" in name else (2, 35, 3, 4)
    array = np.arange(1, np.prod(shape) + 1).reshape(shape)
    stored = layout.pack(array)
    assert (stored.shape, stored.flags.c_contiguous) == (layout.stored_shape(shape), True)
    assert np.array_equal(stored[SUBSCRIPTS[name](*np.indices(shape))], array)
    assert np.count_nonzero(stored) == array.size
    assert np.array_equal(layout.unpack(stored, shape), array)
