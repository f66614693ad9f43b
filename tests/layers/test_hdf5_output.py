import h5py
import pytest
from data_layers import Driven

from caffelite.blob import Blob
from caffelite.errors import CaffeError


def output_layer(path):
    settings = f'hdf5_output_param {{ file_name: "{path.as_posix()}" }}'
    return Driven("HDF5Output", settings, tops=(), bottom=[Blob(2, 3), Blob(2)])


def write(driven, *values):
    for value in values:
        driven.bottom[0].data[...], driven.bottom[1].data[...] = -value, value
        driven.forward()


def labels_in(path):
    with h5py.File(path) as file:
        assert (file["data"].shape[1:], file["label"].shape[1:]) == ((3, 1, 1), (1, 1, 1))
        assert (file["data"][:] == -file["label"][:]).all()
        return file["label"][::2].ravel().tolist()


def test_batches_are_appended_and_an_earlier_file_moves_aside(tmp_path):
    path = tmp_path / "new" / "out.h5"
    write(output_layer(path), 1, 2)
    second = output_layer(path)
    assert labels_in(path) == [1, 2]
    write(second, 3)
    assert (labels_in(path), labels_in(path.with_name("out.old1.h5"))) == ([3], [1, 2])


def test_resume_rewrites_the_rows_after_its_snapshot(tmp_path):
    first, second = output_layer(tmp_path / "out.h5"), output_layer(tmp_path / "out.h5")
    write(first, 1)
    second.layer.set_state(first.layer.get_state())
    write(first, 2, 3)
    write(second, 4)
    assert labels_in(tmp_path / "out.h5") == [1, 4]


def test_each_rank_has_a_file(tmp_path):
    for rank in range(2):
        driven = output_layer(tmp_path / "out.h5")
        driven.layer.set_rank(rank, 2)
        write(driven, rank)
    assert (labels_in(tmp_path / "out.h5"), labels_in(tmp_path / "out.rank1.h5")) == ([0], [1])


def test_rows_of_another_shape_are_refused(tmp_path):
    driven = output_layer(tmp_path / "out.h5")
    write(driven, 1)
    driven.bottom[1].reshape(2, 2)
    with pytest.raises(CaffeError, match='cannot join "label"'):
        write(driven, 2)
    assert labels_in(tmp_path / "out.h5") == [1]
