"""Training runs that give the same result on any number of ranks. As a script, it is one rank of such a job."""

import os
import pickle
import signal
import sys
from pathlib import Path

import fork_runs
import numpy as np
from google.protobuf import text_format
from solver_cases import FILLER, LOSS, dense, weights_of

import caffelite
from caffelite.data.writer import write_images
from caffelite.solvers.mpi.world import join_world

BATCH, RECORDS = 8, 37  # of all ranks together
CROP = "transform_param { mirror: true crop_size: 6 scale: 0.004 } "
SOURCES = {
    "Data": CROP + 'data_param { source: "db" backend: LMDB BATCH }',
    "ImageData": CROP + 'image_data_param { source: "images.txt" shuffle: true BATCH }',
    "HDF5Data": 'hdf5_data_param { source: "hdf5.txt" shuffle: true BATCH }',
    "MemoryData": "memory_data_param { channels: 3 height: 6 width: 6 BATCH }",
    "Python": 'python_param { module: "mpi_cases" layer: "Ragged" }',
}
CONVOLUTION = f"""layer {{ name: "conv" type: "Convolution" bottom: "data" top: "conv"
    convolution_param {{ num_output: 4 kernel_size: 3 {FILLER} }} }}"""
TANH = 'layer { name: "tanh" type: "TanH" bottom: "wide" top: "wide" }'
SHARED = 'param { name: "w" }'
NOISE = """layer { name: "norm" type: "BatchNorm" bottom: "wide" top: "wide" }
    layer { name: "drop" type: "Dropout" bottom: "wide" top: "wide" }"""


def samples():
    rng = np.random.default_rng(0)
    return rng.normal(size=(40, 3, 6, 6)).astype("f"), rng.integers(3, size=40).astype("f")


class Ragged(caffelite.Layer):
    """Splits each batch among the ranks: evenly, and in every other pass unevenly. Each rank counts in its own way."""

    def setup(self, bottom, top):
        self.passes, self.rank, self.ranks = 0, caffelite.solver_rank(), caffelite.solver_count()

    def reshape(self, bottom, top):
        rows = np.arange(BATCH) + self.passes % 5 * BATCH
        cuts = np.arange(1, self.ranks) * BATCH // self.ranks - self.passes % 2
        self.rows = np.split(rows, cuts)[self.rank]
        top[0].reshape(len(self.rows), 3, 6, 6)
        top[1].reshape(len(self.rows))

    def forward(self, bottom, top):
        for blob, array in zip(top, samples()):
            blob.data[...] = array[self.rows]
        self.passes += 1

    def get_resume_state(self):
        return self.passes * (self.rank + 1)

    def set_resume_state(self, state):
        self.passes = state // (self.rank + 1)


def write_data():
    import h5py
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(RECORDS, 3, 8, 8), dtype=np.uint8)
    write_images("db", pixels, np.arange(RECORDS) % 3)
    for index, image in enumerate(pixels):
        Image.fromarray(image.transpose(1, 2, 0)).save(f"{index}.png")
    Path("images.txt").write_text("".join(f"{index}.png {index % 3}\n" for index in range(RECORDS)))
    with h5py.File("samples.h5", "w") as file:
        file["data"], file["label"] = samples()
    Path("hdf5.txt").write_text("samples.h5\n")
    fork_runs.write_data()


def solver_text(settings="", source="Data", middle=TANH, extra="", transpose=False, ranks=None):
    batch = BATCH // (ranks or caffelite.solver_count())
    net = "".join(
        f'layer {{ name: "data" type: "{source}" top: "data" top: "label" include {{ phase: {phase} }} '
        f"{SOURCES[source].replace('BATCH', f'batch_size: {size}')} }}"
        for phase, size in (("TRAIN", batch), ("TEST", 4))
    )
    net += CONVOLUTION + dense("wide", "conv", 48, extra, f"transpose: {transpose}") + middle
    loss = LOSS
    if source == "Python":  # a mean over the same number of rows on each rank, however many it has
        loss = LOSS[:-1] + f"loss_weight: {1 / batch} loss_param {{ normalization: NONE }} }}"
    net += dense("out", "again" if "again" in middle else "wide", 3) + loss
    message = caffelite.SolverParameter(base_lr=0.02, lr_policy="fixed", weight_decay=0.01, solver_mode="CPU")
    return str(
        text_format.Merge(f"net_param {{ {net} }} random_seed: 1 snapshot_prefix: 'saved/run' {settings}", message)
    )


def build(*arguments, observable=False, **options):
    message = text_format.Parse(solver_text(*arguments, **options), caffelite.SolverParameter())
    solver = caffelite.get_solver(message, observable=observable)
    if options.get("source") == "MemoryData":
        solver.net.set_input_arrays(*samples())
    return solver


def step(solver):
    solver.step(6)


def step_with_callbacks(solver):
    if caffelite.solver_rank() == 0:
        solver.add_callback(int, int)
    solver.step(6)


def step_by_hand(solver):
    for _ in range(6):
        solver.net.clear_param_diffs()
        solver.net.forward()
        solver.net.backward()
        solver.apply_update()


def step_from_edited_weights(solver):
    if caffelite.solver_rank() == 0:
        solver.net.params["wide"][0].data[...] *= 0.5
    solver.step(6)


CASES = {
    "SGD": (step, "momentum: 0.9 test_iter: 3 test_interval: 2", {}),
    "Nesterov": (step, 'type: "Nesterov" momentum: 0.9', {"source": "ImageData"}),
    "AdaGrad": (step, 'type: "AdaGrad" delta: 1e-3', {"source": "HDF5Data"}),
    "RMSProp": (step, 'type: "RMSProp" delta: 1e-2 base_lr: 0.003', {"source": "MemoryData"}),
    "AdaDelta": (step, 'type: "AdaDelta" momentum: 0.9 base_lr: 1', {"transpose": True}),
    "Adam": (step, 'type: "Adam" momentum: 0.9 delta: 1e-3', {"observable": True}),
    "iter_size": (step, "iter_size: 2 momentum: 0.9", {}),
    "clipping": (step, "clip_gradients: 0.5 iter_size: 2", {}),
    "max_norm": (step, "", {"extra": "param { max_norm: 2 }"}),
    "shared": (step, "", {"middle": TANH + dense("once", "wide", 48, SHARED) + dense("again", "once", 48, SHARED)}),
    "uneven batches": (step, "", {"source": "Python"}),
    "callbacks on one rank": (step_with_callbacks, "", {}),
    "apply_update": (step_by_hand, "", {}),
    "edited weights": (step_from_edited_weights, "", {}),
}


def run_case(name):
    drive, settings, options = CASES[name]
    solver = build(settings, **options)
    drive(solver)
    scores = [values for test in solver.test_scores for values in test.values()]
    return [*weights_of(solver.net), *scores, np.nan_to_num(solver.smoothed_loss)]


def noisy_runs(source):
    """A run with dropout, BatchNorm and no seed; the same resumed half way; and the last dropout mask."""
    settings = f"random_seed: -1 momentum: 0.9 snapshot: 3 snapshot_prefix: 'saved/{source}'"
    whole, resumed = (build(settings, source, NOISE, observable=True) for _ in range(2))
    whole.step(5)
    resumed.restore("latest")
    resumed.step(2)
    return weights_of(whole.net), weights_of(resumed.net), whole.net.blobs["wide"].data == 0


def run_all():
    from caffelite.solvers.mpi import gradients

    gradients.BUCKET_FLOATS = 100  # so that these small nets fill several
    results = {name: run_case(name) for name in CASES}
    results["noisy"] = [noisy_runs(source) for source in ("Data", "Python")]
    results["forks"] = {name: fork_runs.whole_and_resumed(name) for name in fork_runs.NETS}
    solver = build("momentum: 0.9 snapshot: 3 max_iter: 6")
    results["factored"] = [each.users[0].message.name for each in solver._updater.path(True).factored.values()]
    solver.solve()
    results["threads"] = caffelite.support.cores.threads
    Path(f"rank{caffelite.solver_rank()}.pickle").write_bytes(pickle.dumps(results))


class Mishap(caffelite.Layer):
    """Passes its bottom on, until something befalls the last rank in its fifth backward pass."""

    passes = 0

    def reshape(self, bottom, top):
        top[0].reshape(bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff
        self.passes += 1
        mishap = os.environ.get("MISHAP")
        if not mishap or self.passes != 5:
            return
        join_world().mpi.COMM_WORLD.Barrier()  # until rank 0 has written the snapshot of iteration 4
        if caffelite.solver_rank() == caffelite.solver_count() - 1:
            if mishap.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[mishap])
            else:
                raise {"bug": ZeroDivisionError, "refusal": caffelite.CaffeError}[mishap]("bad luck")


MISHAP = TANH + (
    'layer { name: "again" type: "Python" bottom: "wide" top: "again" '
    'python_param { module: "mpi_cases" layer: "Mishap" } }'
)


def leave_early():
    build().step(3 - caffelite.solver_rank())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
