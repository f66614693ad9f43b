"""Run an experiment on a solver's net, and write an HTML report. An interrupted study continues from its finished runs.

Example:
  caffelite study dropout --solver solver.prototxt --train_size 5000
  caffelite study transfer --solver solver.prototxt --seeds 3
"""

from __future__ import annotations

import argparse

from caffelite.cli.net_flags import add_precision_flag
from caffelite.support.escaping import printable

DROPOUT = "train without dropout, with weight decay, with dropout, and with dropout and max-norm"
TRANSFER = "move the first n layers between nets that learn two halves of the classes"


def _numbers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f'give whole numbers such as 1,2,5, not "{text}"') from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    studies = parser.add_subparsers(dest="study", required=True)
    dropout = studies.add_parser("dropout", help=DROPOUT, description=DROPOUT)
    transfer = studies.add_parser("transfer", help=TRANSFER, description=TRANSFER)
    for name, study in (("dropout", dropout), ("transfer", transfer)):
        study.add_argument("--solver", required=True, help="the solver of a classification net, with a test net")
        study.add_argument("--output", default=f"{name}-study", help="the report's folder (default: %(default)s)")
        study.add_argument("--seeds", type=int, default=3, help="how often to repeat each run (default: 3)")
        add_precision_flag(study)
        study.add_argument("--force", action="store_true", help="write into a folder that holds something else")
    dropout.add_argument("--train_size", type=int, help="train on only the first so many samples")
    dropout.add_argument("--max_norm", type=float, help="the limit on all weights (default: the net's own, or 3)")
    dropout.add_argument("--samples", type=int, default=50, help="the most thinned nets to average (default: 50)")
    transfer.add_argument("--layers", type=_numbers, help="the values of n, such as 1,3,5 (default: all)")
    transfer.add_argument("--classes_a", type=_numbers, help="the labels of half A (default: random for each seed)")


def run(args: argparse.Namespace) -> None:
    from caffelite.methods.dropout.study import study_dropout
    from caffelite.methods.transfer.study import study_transfer

    common = {name: getattr(args, name) for name in ("solver", "output", "seeds", "precision", "force")}
    if args.study == "dropout":
        page = study_dropout(**common, train_size=args.train_size, max_norm=args.max_norm, samples=args.samples).report
    else:
        page = study_transfer(**common, layers=args.layers, classes_a=args.classes_a).report
    print(printable(f"The report is {page}"))
