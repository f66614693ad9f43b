import pytest

from caffelite.errors import CaffeError
from caffelite.layers.fillers import Filler
from caffelite.proto.caffe_pb2 import FillerParameter


@pytest.mark.parametrize(("shape", "cause"), [((1, 1, 4, 4, 4), "2-d"), ((4, 4), "2-d"), ((1, 1, 4, 2), "square")])
def test_the_bilinear_filler_says_what_does_not_fit(shape, cause):
    with pytest.raises(CaffeError, match=f"{cause} filters"):
        Filler(FillerParameter(type="bilinear"), shape)
