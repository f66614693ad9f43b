import numpy as np
import pytest
from data_layers import Driven

from caffelite.errors import CaffeError

DATA = np.arange(12, dtype=np.float32).reshape(4, 1, 1, 3)


def memory_layer():
    return Driven("MemoryData", "memory_data_param { batch_size: 2 channels: 1 height: 1 width: 3 }")


def test_memory_data_goes_round_live_arrays_and_restarts_on_new_ones():
    driven, data = memory_layer(), DATA.copy()
    driven.layer.set_arrays(data, [5, 6, 7, 8])
    np.testing.assert_array_equal(driven.read(2)[0], DATA)
    data += 1
    np.testing.assert_array_equal(driven.forward()[0], DATA[:2] + 1)
    driven.layer.set_arrays(DATA[::-1].astype(np.uint8), np.arange(4).reshape(4, 1, 1, 1))
    data, labels = driven.forward()
    np.testing.assert_array_equal(data, DATA[:1:-1])
    assert labels.tolist() == [[[[0]]], [[[1]]]]


def test_first_arrays_take_up_a_restored_position():
    first, second = memory_layer(), memory_layer()
    first.layer.set_arrays(DATA, range(4))
    first.forward()
    second.layer.set_state(first.layer.get_state())
    second.layer.set_arrays(DATA, range(4))
    np.testing.assert_array_equal(second.forward()[0], DATA[2:])


@pytest.mark.parametrize(
    ("data", "labels", "cause"),
    [
        (DATA[:3], range(3), "whole batches"),
        (DATA[:0], [], "whole batches"),
        (DATA[:, 0], range(4), "each sample"),
        (DATA, range(3), "one for each"),
        (DATA, np.zeros((4, 2)), "one for each"),
        (DATA, list("abcd"), "real numbers"),
        ([[1], [2, 3]], range(2), "must be an array"),
    ],
)
def test_bad_arrays_are_refused(data, labels, cause):
    driven = memory_layer()
    with pytest.raises(CaffeError, match=cause):
        driven.layer.set_arrays(data, labels)
    with pytest.raises(CaffeError, match="set_input_arrays"):
        driven.forward()


def test_dummy_data_fills_constants_once_and_the_rest_at_every_pass():
    fillers = 'data_filler { value: 2 } data_filler { type: "uniform" min: 3 max: 4 }'
    driven = Driven("DummyData", f"dummy_data_param {{ num: 5 channels: 2 channels: 3 height: 1 width: 4 {fillers} }}")
    constant, first = driven.forward()
    assert (constant.shape, first.shape) == ((5, 2, 1, 4), (5, 3, 1, 4))
    assert (constant == 2).all()
    driven.top[0].data[...] = 9
    constant, second = driven.forward()
    assert (constant == 9).all()
    assert (first != second).all()
    assert 3 <= second.min() < second.max() <= 4


@pytest.mark.parametrize("settings", ["", "num: 1", "shape {} num: 1", "shape {} shape {} shape {}"])
def test_dummy_data_needs_one_shape_for_each_top(settings):
    with pytest.raises(CaffeError, match="give "):
        Driven("DummyData", f"dummy_data_param {{ {settings} }}")
