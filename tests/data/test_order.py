"""Data's `shuffle`, and records with several labels."""

from pathlib import Path

import numpy as np
import pytest
from data_layers import Driven, random_images, write_image_list, write_records

from caffelite.data.datum import image_record
from caffelite.errors import CaffeError
from caffelite.proto.caffe_pb2 import DatumLabels

pytestmark = pytest.mark.usefixtures("in_empty_folder")
IMAGES = random_images(14)
SHUFFLED = 'data_param { source: "db" batch_size: 4 shuffle: true }'


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_each_shuffled_epoch_has_every_record_once_in_a_new_order(backend):
    if backend == "leveldb":
        pytest.importorskip("plyvel")
    write_records("db", map(image_record, IMAGES, range(14)), backend)
    images, labels = Driven("Data", SHUFFLED).read(7)
    np.testing.assert_array_equal(images, IMAGES[labels.astype(int)])
    first, second = labels.reshape(2, 14).tolist()
    assert sorted(first) == sorted(second) == list(range(14)) != first != second


def test_a_shuffled_stream_resumes_in_the_middle_of_an_epoch():
    write_records("db", map(image_record, IMAGES, range(14)))
    whole, resumed = Driven("Data", SHUFFLED), Driven("Data", SHUFFLED, seed=1)
    whole.read(5)
    resumed.layer.set_state(whole.layer.get_state())
    np.testing.assert_array_equal(resumed.read(5)[1], whole.read(5)[1])


def test_datums_may_hold_a_text():
    texts = [[3, 1, 0], [300, 2, 2], [5, 0, 0], [1, 2]]
    write_records("db", [image_record(IMAGES[0]) + DatumLabels(label=text).SerializeToString() for text in texts])
    source = Driven("Data", 'data_param { source: "db" batch_size: 3 }')
    assert source.top[1].shape == (3, 3, 1, 1)
    assert source.forward()[1][..., 0, 0].tolist() == texts[:3]
    with pytest.raises(CaffeError, match=r"0003.*it has 2 labels, and the first 3"):
        source.forward()


def test_a_list_may_hold_texts():
    write_image_list(IMAGES[:2])
    Path("0.png").rename("page 7")
    Path("list.txt").write_text("page 7 3 1 0\n1.png 300 2 2\n")
    settings = 'image_data_param { source: "list.txt" batch_size: 2 }'
    assert Driven("ImageData", settings).forward()[1][..., 0, 0].tolist() == [[3, 1, 0], [300, 2, 2]]
    Path("list.txt").write_text("1.png 3 1 0\n1.png 2 2\n")
    with pytest.raises(CaffeError, match=r"list\.txt:2: .*3 whole numbers"):
        Driven("ImageData", settings)
