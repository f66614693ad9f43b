"""The command line. Each command is a module with a docstring, `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence

from caffelite.cli.flags import Parser, is_flag, with_flag_files
from caffelite.cli.streams import discard_output, prepare_streams
from caffelite.errors import CaffeError, suggestion
from caffelite.support.escaping import printable
from caffelite.version import VERSION

# Command `name` lives in `caffelite.cli.commands.name`, which is imported only when it runs.
GROUPS = {
    "Train and run": {
        "train": "train or fine-tune a net from a solver file",
        "test": "score a trained net",
        "predict": "print the likeliest classes of images",
        "finetune": "adapt a trained net to a folder of images",
        "extract_features": "write the values of named blobs to a database",
    },
    "Get and convert nets": {
        "pretrained": "fetch a net that was trained on ImageNet",
        "import": "convert an ONNX model to Caffe's files",
        "export": "convert a net to ONNX",
    },
    "Prepare data": {
        "dataset": "prepare a standard data set",
        "convert_imageset": "pack listed images into a database",
        "convert_annoset": "pack images and their boxes into a database",
        "compute_image_mean": "average the images of a database",
    },
    "Inspect": {
        "summary": "list each layer's shape, parameters, FLOPs and memory",
        "time": "time each layer's forward and backward pass",
        "plot": "draw loss, accuracy and learning rate from logs",
        "draw_net": "draw a net as a graph",
        "visualize": "show what a net's units respond to",
        "study": "run an experiment and write its report",
    },
    "Set up": {
        "demo": "train a small net, to try things out",
        "adopt": "stand in for make in a checkout of Caffe",
        "device_query": "describe the processor that nets run on",
        "warmup": "compile the kernels ahead of time",
        "upgrade_net_proto_text": "rewrite an old net prototxt in today's format",
        "upgrade_net_proto_binary": "rewrite an old caffemodel in today's format",
        "upgrade_solver_proto_text": "rewrite an old solver prototxt in today's format",
    },
}
COMMANDS = {name: purpose for group in GROUPS.values() for name, purpose in group.items()}

INTERRUPTED, BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def overview() -> str:
    width = max(map(len, COMMANDS))
    lines = ["usage: caffelite COMMAND [FLAGS]", "", "Runs and trains Caffe models."]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:{width}}  {purpose}" for name, purpose in group.items())]
    lines += [
        "",
        "Flags take Caffe's spellings: -solver x, --solver=x, --noshuffle. Every command",
        "takes --help, --minloglevel (1 hides information, 2 warnings too), --log_dir",
        "and --flagfile (a file with one --flag=value on each line).",
        "",
        "Example:",
        "  caffelite train --solver lenet_solver.prototxt",
    ]
    return "\n".join(lines)


def parser_for(command: str) -> Parser:
    module = importlib.import_module(f"caffelite.cli.commands.{command}")
    parser = Parser(prog=f"caffelite {command}", description=module.__doc__)
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def _split_command(words: list[str]) -> tuple[str | None, list[str]]:
    """The command and the other words. Flags may come first, and a flag's value may look like a command."""
    for index, word in enumerate(words):
        if is_flag(word):
            continue
        before = words[index - 1] if index else ""
        may_be_value = is_flag(before) and "=" not in before
        if word in COMMANDS and not (may_be_value and not parser_for(word).is_switch(before)):
            return word, words[:index] + words[index + 1 :]
        if not may_be_value:
            raise CaffeError(f'there is no command "{word}".{suggestion(word, COMMANDS)} See caffelite --help.')
    return None, words


def run_command(words: list[str]) -> None:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    command, words = _split_command(with_flag_files(words))
    flags = {word.lstrip("-") for word in words if is_flag(word)}
    if command is not None:
        from caffelite.cli.glog import logging_as_asked

        args = parser_for(command).parse(words)
        with logging_as_asked(args):
            args.run(args)
    elif "version" in flags:
        print(f"caffelite version {VERSION}")
    elif not words or flags & {"h", "help", "helpshort", "helpfull"}:
        print(overview())
    else:
        raise CaffeError("no command was given, as in: caffelite train --solver FILE. See caffelite --help.")


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory; try a smaller batch. {error}".rstrip()
    return str(error)


def main(argv: Sequence[str] | None = None, dispatch: Callable[[list[str]], None] = run_command) -> int:
    """Run one command line, and return its exit status."""
    if argv is None:  # a script that passes its own words keeps its streams as they are
        prepare_streams()
    try:
        try:
            dispatch([os.fspath(word) for word in (sys.argv[1:] if argv is None else argv)])
        finally:
            sys.stdout.flush()
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        print("caffelite: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        discard_output()
        return BROKEN_PIPE
    except (CaffeError, OSError, MemoryError) as error:
        print(printable(f"caffelite: error: {_explain(error)}"), file=sys.stderr)
        return 1
    return 0
