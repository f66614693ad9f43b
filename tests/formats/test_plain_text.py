"""Whatever the quick reader takes, protobuf's parser takes too, with the same result."""

import random
import re
from pathlib import Path

import pytest
from google.protobuf import text_format

from caffelite.formats.plain_text import read_plain
from caffelite.proto.caffe_pb2 import NetParameter

PLAIN = """name: 'é # {' force_backward: true  # a comment with } and "
input_shape { dim: -1, dim: 0x10; dim: 010 }
layer: { name: "" bottom: "a" bottom: "b" phase: TEST relu_param {}, loss_weight: .5f loss_weight: -inf
  pooling_param { pool: 1 pad: 4294967295 } power_param { scale: 1e39 } blobs { double_data: 1e-3 } }
"""
WORDS = [*"{}<>[]:,;#'\"\\-.\n\f", "", "1.5", "-1", "4294967296", "9" * 30, "1_0", "nan", "TRAIN", "t", "'x'", "name"]


def is_read_as_protobuf_does(text):
    message = NetParameter()
    taken = read_plain(text, message)
    expected = text_format.Parse(text, NetParameter()) if taken else NetParameter()
    assert message.SerializePartialToString() == expected.SerializePartialToString(), text
    return taken


def test_usual_files_are_plain():
    assert is_read_as_protobuf_does(PLAIN)
    assert is_read_as_protobuf_does((Path(__file__).parents[1] / "files/fc6-fragment.prototxt").read_text())


@pytest.mark.parametrize(
    "more",
    ["name: 'b'", "state {} state {}", "input: ['a']", r"input: 'a\n'", "input: 'a' 'b'", "input {}", "layer: 1", "}"],
)
def test_other_texts_are_left_to_protobuf(more):
    assert not is_read_as_protobuf_does(PLAIN + more)


def test_texts_with_a_word_replaced():
    rng, words, taken = random.Random(0), re.findall(r"[\w.]+|\s+|.", PLAIN), 0
    for _ in range(2000):
        at = rng.randrange(len(words))
        taken += is_read_as_protobuf_does("".join([*words[:at], rng.choice(WORDS), *words[at + 1 :]]))
    assert 200 < taken < 1800
