"""What every data layer owes a solver: exact resume, ranks that share one stream, and tidy threads."""

import gc
import json
import multiprocessing
import threading
from pathlib import Path

import numpy as np
import pytest
from data_layers import Driven, random_images, write_hdf5_list, write_image_list

from caffelite.data import hdf5_source
from caffelite.data.writer import write_images
from caffelite.errors import CaffeError

AUGMENT = "transform_param { crop_size: 4 mirror: true }"
SOURCES = {
    "lmdb": ("Data", 'data_param { source: "lmdb" batch_size: # }' + AUGMENT),
    "leveldb": ("Data", 'data_param { source: "leveldb" batch_size: # }' + AUGMENT),
    "images": (
        "ImageData",
        'image_data_param { source: "list.txt" batch_size: # shuffle: true rand_skip: 5 }' + AUGMENT,
    ),
    "hdf5": ("HDF5Data", 'hdf5_data_param { source: "hdf5.txt" batch_size: # shuffle: true }'),
    "windows": ("WindowData", 'window_data_param { source: "windows.txt" batch_size: # context_pad: 1 }' + AUGMENT),
    "memory": ("MemoryData", "memory_data_param { batch_size: # channels: 3 height: 6 width: 5 }"),
    "dummy": ("DummyData", 'dummy_data_param { shape { dim: # dim: 3 } data_filler { type: "gaussian" } }'),
}


@pytest.fixture(params=SOURCES)
def make(request, in_empty_folder, monkeypatch):
    images = random_images(12)
    if request.param in ("lmdb", "leveldb"):
        write_images(request.param, images[:7], np.arange(7), request.param)
    write_image_list(images[:7])
    write_hdf5_list([11, 2, 4])
    monkeypatch.setattr(hdf5_source, "WINDOW_BYTES", 48)
    monkeypatch.setattr(hdf5_source, "BLOCK_BYTES", 24)
    Path("windows.txt").write_text(
        "".join(f"# {n}\n{n}.png\n3 6 5 2\n{n + 1} 1 0 0 3 3\n0 0 1 1 4 4\n" for n in (0, 1))
    )

    def make(batch_size, seed=0, rank=0, ranks=1):
        kind, settings = SOURCES[request.param]
        driven = Driven(kind, settings.replace("#", str(batch_size)), "TRAIN", seed=seed)
        driven.layer.set_rank(rank, ranks)
        if kind == "MemoryData":
            driven.layer.set_arrays(images, np.arange(12))
        return driven

    return make


def assert_same(got, expected):
    for got_top, expected_top in zip(got, expected, strict=True):
        np.testing.assert_array_equal(got_top, expected_top)


def test_resume_is_exact_at_every_batch(make):
    unbroken, other = make(3), make(3, seed=1)
    states, batches = [], []
    for _ in range(9):
        states.append(json.dumps(unbroken.layer.get_state()))
        batches.append(unbroken.forward())
    for start in (3, 0, 7, 1, 6, 2, 5, 4):
        other.layer.set_state(json.loads(states[start]))
        assert_same(other.forward(), batches[start])
        assert_same(other.forward(), batches[start + 1])
        assert json.dumps(other.layer.get_state()) == [*states, json.dumps(unbroken.layer.get_state())][start + 2]


def test_ranks_share_one_stream_across_changes_of_their_count(make):
    single, state = make(6), make(6).layer.get_state()
    for count in (2, 3, 1, 6):
        ranks = [make(6 // count, seed=rank + 1, rank=rank, ranks=count) for rank in range(count)]
        for driven in ranks:
            driven.layer.set_state(state)
        for _ in range(3):
            whole = single.forward()
            for rank, driven in enumerate(ranks):
                assert_same(driven.forward(), [top[rank::count] for top in whole])
        state = ranks[0].layer.get_state()


def test_threads_start_at_the_first_pass_and_end_with_the_layer(make):
    earlier = set(threading.enumerate())
    driven = make(3)
    assert set(threading.enumerate()) <= earlier
    driven.read(2)
    del driven
    gc.collect()
    while threads := set(threading.enumerate()) - earlier:
        thread = threads.pop()
        if thread.ident is not None:
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_carries_on_where_its_parent_stood(make):
    driven, context = make(3), multiprocessing.get_context("fork")
    driven.forward()
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(driven.read(5)), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert_same(receiver.recv(), driven.read(5))
    child.join()
    assert child.exitcode == 0


def test_foreign_state_is_refused():
    layer = Driven("DummyData", "dummy_data_param { shape { dim: 1 } }").layer
    sound = layer.get_state()
    for state in (3, [], {}, {**sound, "seed": -1}, {**sound, "position": 1.5}, {**sound, "key": "xyz"}):
        with pytest.raises(CaffeError, match="saved state"):
            layer.set_state(state)
