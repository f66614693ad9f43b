import contextlib
import os
import random
from pathlib import Path

import lmdb
import numpy as np
import pytest
from data_layers import Driven, random_images, write_records

from caffelite.data.datum import RawLayout, datum_image, image_record, parse_datum
from caffelite.data.images import encode_image
from caffelite.data.writer import write_images
from caffelite.errors import CaffeError
from caffelite.formats.blobs import write_blob
from caffelite.proto.caffe_pb2 import Datum

IMAGES = random_images(7)
LABELS = np.array([0, 1, 127, 128, 999, -1, 70000])


def data_layer(transform="", batch_size=3, phase="TEST"):
    settings = f'data_param {{ source: "db" batch_size: {batch_size} }} transform_param {{ {transform} }}'
    return Driven("Data", settings, phase)


def encoded_record(image, label, encoding="png"):
    return Datum(data=encode_image(image.transpose(1, 2, 0), encoding), label=label, encoded=True).SerializeToString()


def float_record(image, label):
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, float_data=image.ravel().tolist(), label=label)
    return datum.SerializeToString()


def label_first_record(image, label):
    return Datum(label=label).SerializeToString() + image_record(image)


KINDS = [image_record, encoded_record, float_record, label_first_record]


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
@pytest.mark.parametrize("kinds", [*([kind] * 7 for kind in KINDS), KINDS * 2])
def test_records_come_in_order_and_wrap(backend, kinds):
    write_records("db", [kind(*pair) for kind, *pair in zip(kinds, IMAGES, LABELS)], backend)
    layer = data_layer()
    assert [blob.shape for blob in layer.top] == [(3, 3, 6, 5), (3,)]
    data, labels = layer.read(7)
    np.testing.assert_array_equal(data, np.tile(IMAGES, (3, 1, 1, 1)))
    np.testing.assert_array_equal(labels, np.tile(LABELS, 3))


def test_float_record_is_a_plain_datum():
    values = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    assert parse_datum(image_record(values, 5)) == parse_datum(float_record(values, 5))


def test_raw_records_with_any_labels_are_sliced_in_bulk():
    records = [*map(image_record, IMAGES, LABELS), image_record(IMAGES[0])]
    images, labels = RawLayout(records[0]).unpack(records)
    np.testing.assert_array_equal(images, [*IMAGES, IMAGES[0]])
    np.testing.assert_array_equal(labels, [*LABELS, 0])


@pytest.mark.parametrize("kind", [image_record, encoded_record])
def test_training_crops_and_mirrors_evenly_with_the_mean_under_them(kind):
    mean = np.random.default_rng(1).uniform(0, 255, (1, 3, 6, 5)).astype(np.float32)
    write_blob("mean", mean)
    write_records("db", [kind(IMAGES[0], 0)])
    whole = (IMAGES[0] - mean[0]) * np.float32(0.3)
    crops = [whole[:, y : y + 4, x : x + 4][..., ::step] for y in range(3) for x in range(2) for step in (1, -1)]
    data, _ = data_layer('crop_size: 4 mirror: true mean_file: "mean" scale: 0.3', 60, "TRAIN").read(10)
    counts = [(data == crop).all(axis=(1, 2, 3)).sum() for crop in crops]
    assert sum(counts) == 600
    assert 25 < min(counts) <= max(counts) < 75  # 50 expected, with a deviation of 7


def test_testing_takes_the_centre_and_still_mirrors():
    write_images("db", IMAGES[:1], LABELS[:1])
    data, _ = data_layer("crop_size: 3 mirror: true mean_value: 1 mean_value: 2 mean_value: 3", 20).forward()
    centre = IMAGES[0, :, 1:4, 1:4] - np.arange(1, 4)[:, None, None]
    np.testing.assert_array_equal(np.unique(data, axis=0), np.unique([centre, centre[..., ::-1]], axis=0))


def test_batch_larger_than_a_slab_is_normalised_throughout():
    images = random_images(5, (1, 250, 250))
    write_images("db", images, np.arange(5))
    write_blob("mean", images[:1])
    np.testing.assert_array_equal(data_layer('mean_file: "mean"', 5).forward()[0], images - images[0].astype(float))


def test_sizes_may_vary_with_batch_1_or_a_crop():
    images = [random_images(1, (3, size, size + 1))[0] for size in (4, 6, 5)]
    write_records("db", map(image_record, images))
    layer = data_layer(batch_size=1)
    for image in images:
        np.testing.assert_array_equal(layer.forward()[0], image[None])
    np.testing.assert_array_equal(data_layer("crop_size: 4").forward()[0][1], images[1][:, 1:5, 1:5])
    with pytest.raises(CaffeError, match=r"db, record '0001': the image is 3 x 6 x 7, but .*'0000'.* 3 x 4 x 5"):
        data_layer().forward()


def test_encoded_channels_can_be_forced():
    write_records("db", [encoded_record(IMAGES[0], 0), encoded_record(IMAGES[1, :1], 1)])
    np.testing.assert_array_equal(data_layer("force_color: true").forward()[0][1], IMAGES[1, [0, 0, 0]])
    np.testing.assert_array_equal(data_layer("force_gray: true").forward()[0][1], IMAGES[1, :1])
    with pytest.raises(CaffeError, match="force_color"):
        data_layer().forward()


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        ("crop_size: 6", "only 6 x 5"),
        ("mean_value: 1 mean_value: 2", "2 mean_values"),
        ('mean_file: "mean"', "mean is 3 x 2 x 2"),
        ('mean_file: "mean" mean_value: 1', "not both"),
        ("force_color: true force_gray: true", "not both"),
    ],
)
def test_transform_that_does_not_fit_is_refused_at_once(transform, cause):
    write_images("db", IMAGES, LABELS)
    write_blob("mean", np.zeros((1, 3, 2, 2)))
    with pytest.raises(CaffeError, match=cause):
        data_layer(transform)


def test_bad_record_fails_its_own_batch_every_time():
    write_records("db", [*map(image_record, IMAGES), b"\xff\xff"])
    layer = data_layer()
    np.testing.assert_array_equal(layer.read(2)[0], IMAGES[:6])
    for _ in range(2):
        with pytest.raises(CaffeError, match="record '0007': the record is not a Datum"):
            layer.forward()


def test_missing_empty_and_truncated_databases_are_refused():
    with pytest.raises(CaffeError, match="no such database"):
        data_layer()
    Path("db").mkdir()
    with pytest.raises(CaffeError, match="not the folder of"):
        data_layer()
    write_records("db", [])
    with pytest.raises(CaffeError, match="empty"):
        data_layer()
    write_images("db", random_images(500), np.arange(500), force=True)
    os.truncate("db/data.mdb", Path("db/data.mdb").stat().st_size // 2)
    with pytest.raises(CaffeError, match=r"cut short|cannot be read"):
        data_layer()


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_layers_share_a_database_and_leave_its_data_untouched(backend):
    def contents():
        return {
            file.name: (file.stat().st_mtime_ns, file.read_bytes())
            for file in Path("db").iterdir()
            if file.name != "lock.mdb"
        }

    write_images("db", IMAGES, LABELS, backend)
    before = contents()
    first, second = data_layer(), data_layer(batch_size=2)
    assert [list(layer.forward()[1]) for layer in (first, second, first)] == [[0, 1, 127], [0, 1], [128, 999, -1]]
    assert contents() == before


def test_database_that_a_script_wrote_and_closed_is_read():
    with lmdb.open("db") as environment, environment.begin(write=True) as transaction:
        transaction.put(b"only", image_record(IMAGES[0], 4))
    assert list(data_layer().forward()[1]) == [4, 4, 4]


def mutated(record, rng):
    data = bytearray(record)
    for _ in range(rng.randint(1, 3)):
        # The ends of a record hold its structure.
        place = rng.choice([rng.randrange(12), -rng.randrange(12), rng.randrange(len(record))]) % (len(data) + 1)
        data[place : place + rng.choice([0, 1, 1, 1, 5, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 1, 5]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
def test_mutated_datums_give_a_result_or_our_error(rounds=3000):
    rng, image = random.Random(0), IMAGES[0]
    sound = [*(kind(image, 3) for kind in KINDS), *(encoded_record(image, 3, kind) for kind in ("jpg", "bmp", "webp"))]
    layout, results = RawLayout(sound[0]), 0
    for _ in range(rounds):
        record = mutated(rng.choice(sound), rng)
        if unpacked := layout.unpack([record]):  # the bulk path must agree with the parser
            np.testing.assert_array_equal(unpacked[0][0], datum_image(parse_datum(record)))
            assert unpacked[1][0] == np.float32(parse_datum(record).label)
        with contextlib.suppress(CaffeError):
            assert datum_image(parse_datum(record), rng.choice([None, True, False])).ndim == 3
            RawLayout(record).unpack(sound)
            results += 1
    assert 0 < results < rounds


def test_rand_skip_is_ignored_as_in_caffe():
    write_records("db", [image_record(image, label) for image, label in zip(IMAGES, LABELS)])
    layer = Driven("Data", 'data_param { source: "db" batch_size: 3 rand_skip: 1000 }', "TRAIN")
    assert layer.forward()[1].tolist() == LABELS[:3].tolist()
