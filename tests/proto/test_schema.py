import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pool

from caffelite.proto import caffe_pb2

ROOT = Path(__file__).parents[2]


def test_generated_files_are_current():
    pytest.importorskip("grpc_tools")
    assert subprocess.run([sys.executable, ROOT / "tools" / "generate_schema.py", "--check"]).returncode == 0


def test_messages_pickle_and_copy():
    net = caffe_pb2.NetParameter(name="net", layer=[{"type": "Clip", "clip_param": {"min": 1}, "phase": "TEST"}])
    assert pickle.loads(pickle.dumps(net)) == copy.deepcopy(net) == net
    assert pickle.loads(pickle.dumps(net.layer[0])).phase == caffe_pb2.TEST


def test_enums_are_where_generated_code_has_them():
    assert (caffe_pb2.TRAIN, caffe_pb2.TEST, caffe_pb2.Phase.Name(1)) == (0, 1, "TEST")
    assert caffe_pb2.PoolingParameter.AVE == caffe_pb2.PoolingParameter.PoolMethod.Value("AVE") == 1


def test_the_shared_pool_stays_free_for_other_packages():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("caffe.NetParameter")


def test_every_field_that_caffe_wrote_is_known():
    wire = (ROOT / "tests" / "files" / "SGD_iter_8.caffemodel").read_bytes()
    net = caffe_pb2.NetParameter.FromString(wire)
    net.DiscardUnknownFields()
    assert net.SerializeToString() == wire
