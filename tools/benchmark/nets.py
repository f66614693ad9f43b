"""Time whole nets beside the peers, in float32 or bf16, on all cores.

A row is NET:train:BATCH or NET:predict:BATCH, with :SIDE after it for another image size. One that is spelled out in
full need not be in the table.

  nets.py                                    the standard rows
  nets.py --odd                              three other nets, at odd batch and image sizes
  nets.py '*:train' --avx2 --engines caffelite,torch-nhwc
  nets.py resnet50:train:5:161 --threads 1
  nets.py resnet50:train vgg16:train --memory
"""

import re
import statistics
import tempfile
from pathlib import Path

import harness
from architectures import NETS, net_message, solver_text
from google.protobuf.json_format import MessageToDict
from net_jobs import ENGINES, PREDICT_ONLY, WITH_BF16

STANDARD = [
    *("fc-head:train:64", "fc-head:train:256", "mlp:train:100", "lenet:train:64", "cifar-quick:train:100"),
    *("alexnet:train:32", "googlenet:train:16", "resnet50:train:8", "mobilenet:train:16", "vgg16:train:4"),
    *("lenet:predict:1", "alexnet:predict:1", "googlenet:predict:1", "squeezenet:predict:1", "mobilenet:predict:1"),
    *("resnet50:predict:1", "resnet50:predict:16", "vgg16:predict:1"),
]
ODD = [
    *("resnet18:train:11:197", "nin:train:13:211", "mobilenet-v2:train:7:171"),
    *("resnet18:predict:3:197", "nin:predict:1:211", "mobilenet-v2:predict:1:171"),
]
ROW = re.compile(rf"({'|'.join(NETS)}):(train|predict):([1-9]\d*)(?::([1-9]\d*))?")


def describe(row, folder):
    """Write the row's files, and return the arguments of `net_jobs.Work`."""
    name, job, batch, side = ROW.fullmatch(row).groups()
    body, sample = NETS[name]
    shape = [int(batch), sample[0], *(int(side or length) for length in sample[1:])]
    message = net_message(body, shape, train=job == "train")
    net_file, solver_file = Path(folder, "net.prototxt"), Path(folder, "solver.prototxt")
    net_file.write_text(str(message))
    solver_file.write_text(solver_text(net_file))
    layers = MessageToDict(message, preserving_proto_field_name=True)["layer"]
    return net_file, solver_file if job == "train" else None, layers, shape


def measure(row, engines, args):
    able = [engine for engine in engines if ":predict:" in row or engine not in PREDICT_ONLY]
    with tempfile.TemporaryDirectory() as folder, harness.Bench(args) as bench:
        description = describe(row, folder)
        figures = bench.measure(row, {engine: ("net_jobs.job", engine, *description, args.bf16) for engine in able})
    values = {engine: figure.megabytes if args.memory else figure.ms[0] for engine, figure in figures.items()}
    return values, harness.lead(values) if len(values) == len(able) else None  # a peer that failed may be the best


def main():
    flags = harness.parser(__doc__, rounds=7, seconds=0.25)
    usual = ",".join(engine for engine in ENGINES if engine != "torch-compile")
    flags.add_argument("--engines", default=usual, help="default: %(default)s; there is torch-compile too")
    flags.add_argument("--odd", action="store_true", help="choose among the odd rows")
    flags.add_argument("--bf16", action="store_true", help="take products in bf16, in the engines that can")
    flags.add_argument("--memory", action="store_true", help="print each process's peak memory instead of its time")
    args = harness.parse(flags)
    engines = [engine for engine in args.engines.split(",") if harness.python_of(engine)]
    if unknown := set(engines) - set(ENGINES):
        flags.error(f"there is no engine {', '.join(unknown)}")
    if args.bf16:
        engines = [engine for engine in engines if engine in WITH_BF16]
    if args.avx2 and "onnxruntime" in engines:
        engines.remove("onnxruntime")
    table = ODD if args.odd else STANDARD
    chosen = ([each] if ROW.fullmatch(each) else harness.select(table, [each]) for each in args.patterns or ["*"])
    rows, ratios = dict.fromkeys(row for found in chosen for row in found), {}
    harness.print_header("peak MB" if args.memory else "ms per iteration", *engines, "best peer / caffelite")
    for row in rows:
        values, ratio = measure(row, engines, args)
        harness.print_row(row, *map(values.get, engines), ratio)
        ratios.setdefault(row.split(":")[1], []).append(ratio)
    print()
    for job, own in ratios.items():
        if all(own):
            print(f"{job}: geometric mean {statistics.geometric_mean(own):.2f}x, worst {min(own):.2f}x")


if __name__ == "__main__":
    main()
