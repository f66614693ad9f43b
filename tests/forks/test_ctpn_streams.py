"""CTPN's CPU code gives every stream of an Lstm the first stream's recurrent term. Its GPU code does not."""

import numpy as np
from forks.harness import HERE, Cases, generator, layer, passes
from reference.test_recordings import assert_agree

import caffelite


def test_the_first_stream_agrees_with_ctpns_cpu_code():
    cases, settings = Cases(), 'lstm_param { num_output: 4 weight_filler { type: "xavier" } }'
    cases.add("ctpn-Lstm", {"a": (7, 2, 6)}, layer("Lstm", "a", "y", settings))
    got = passes(caffelite, cases["ctpn-Lstm-1"], generator("ctpn-Lstm-1"))
    with np.load(HERE / "recorded" / "core" / "ctpn-Lstm-1.npz") as recording:
        keys = "pass 1: y", "pass 2: y"
        assert_agree(*({key: results[key][:, 0] for key in keys} for results in (got, recording)))
