"""An argparse parser that also reads every spelling of gflags, which Caffe's tools use."""

from __future__ import annotations

import argparse
import glob
import os
import re
import shutil
import textwrap
from collections.abc import Mapping
from typing import Any, NoReturn

from caffelite.errors import CaffeError, require, suggestion

Flags = dict[str, tuple[str, argparse.Action]]  # by name: the spelling that argparse knows, and the action

TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
# These steer glog's own files and buffers. Old command lines pass them, and they change nothing here.
IDLE_GLOG_SWITCHES = ("logtostderr", "alsologtostderr", "colorlogtostderr", "log_prefix", "stop_logging_if_full_disk")
IDLE_GLOG_VALUES = ("stderrthreshold", "v", "vmodule", "logbuflevel", "logbufsecs", "max_log_size")


def is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def with_flag_files(words: list[str], reading: tuple[str, ...] = ()) -> list[str]:
    """The line with each `--flagfile=a,b` replaced by the flags in those files, which have one on each line."""
    expanded: list[str] = []
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        if word == "--":
            return [*expanded, word, *remaining]
        if not (is_flag(flag) and _key(flag) == "flagfile"):
            expanded.append(word)
            continue
        for path in (value if equals else next(remaining, "")).split(","):
            require(path, f"{flag} needs a file name")
            require(os.path.realpath(path) not in reading, f"the flag file {path} includes itself")
            expanded += with_flag_files(_read_flags(path), (*reading, os.path.realpath(path)))
    return expanded


def _read_flags(path: str) -> list[str]:
    from caffelite.formats.text import iter_lines

    flags = []
    for number, line in iter_lines(path):
        flag = line.strip()
        if flag and not flag.startswith("#"):
            require(re.match(r"--?[A-Za-z][\w-]*(=|$)", flag), f"{path}:{number}: write one --flag=value on each line")
            flags.append(flag)
    return flags


def wildcard_matches(word: str) -> list[str]:
    """The paths that fit a pattern, or else the word itself. As in Windows' own commands, brackets are plain text."""
    matches = sorted(glob.glob(word.replace("[", "[[]"))) if re.search(r"[*?]", word) else []
    return [os.path.join(os.curdir, path) if path.startswith("-") else path for path in matches] or [word]


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _glog_parser() -> Parser:
    parser = Parser(prog="caffelite", add_help=False)
    parser.add_argument("--minloglevel", type=int)
    parser.add_argument("--log_dir")
    for name in IDLE_GLOG_SWITCHES:
        parser.add_argument(f"--{name}", action="store_true", default=argparse.SUPPRESS)
    for name in IDLE_GLOG_VALUES:
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS)
    return parser


class Parser(argparse.ArgumentParser):
    """Reads `-x v`, `--x=v`, `--nox` and `--x=false`, with dashes or underscores, and raises on a bad line."""

    def __init__(self, **settings: Any) -> None:
        # argparse has no public list of what was declared.
        self._own_flags: Flags = {}
        self._subcommands: Mapping[str, Parser] = {}
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **settings)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        return self._note(super().add_argument(*names, **settings))

    def add_argument_group(self, *names: Any, **settings: Any) -> Any:
        group: Any = super().add_argument_group(*names, **settings)
        add = group.add_argument
        group.add_argument = lambda *names, **settings: self._note(add(*names, **settings))
        return group

    def add_subparsers(self, **settings: Any) -> Any:
        chooser = super().add_subparsers(**settings)
        self._subcommands = chooser.choices
        return chooser

    def _note(self, action: argparse.Action) -> argparse.Action:
        self._own_flags |= {_key(option): (option, action) for option in action.option_strings}
        return action

    def flags(self) -> Flags:
        """Those of this parser and of its subcommands."""
        inner = {key: flag for parser in self._subcommands.values() for key, flag in parser.flags().items()}
        return inner | self._own_flags

    def format_help(self) -> str:
        """Wraps the description's prose to the terminal, and keeps paragraphs with indented lines, such as examples."""
        width = max(shutil.get_terminal_size().columns - 2, 20)
        parts = (self.description or "").strip("\n").split("\n\n")
        self.description = "\n\n".join(
            part if re.search(r"(?m)^ ", part) else textwrap.fill(part, width) for part in parts
        )
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise CaffeError(f"{message}{'' if message.endswith(('.', '?')) else '.'} See {self.prog} --help.")

    def is_switch(self, word: str) -> bool:
        """Whether the word is a flag that takes no value."""
        flags = _glog_parser().flags() | self.flags()
        found = flags.get(_key(word)) or flags.get(_key(word).removeprefix("no").lstrip("_"))
        return found is not None and found[1].nargs == 0

    def parse(self, words: list[str]) -> argparse.Namespace:
        """The command's arguments, with `minloglevel` and `log_dir`, which every command takes."""
        glog = _glog_parser()
        own_flags = self.flags()
        glog_options = {option for key, (option, _) in glog.flags().items() if key not in own_flags}
        words = self._respell(words, glog.flags() | own_flags)
        logging = glog.parse_args([word for word in words if word.partition("=")[0] in glog_options])
        words = [word for word in words if word.partition("=")[0] not in glog_options]
        if os.name == "nt":  # whose shells leave this to the program; a flag's one value is joined to it by now
            words = [path for word in words for path in ([word] if is_flag(word) else wildcard_matches(word))]
        args = self.parse_args(words) if self._subcommands or "--" in words else self.parse_intermixed_args(words)
        return argparse.Namespace(**vars(logging) | vars(args))

    def _respell(self, words: list[str], flags: Flags) -> list[str]:
        """The same line as argparse spells it."""
        respelled: list[str] = []
        remaining = iter(words)
        for word in remaining:
            if word == "--":
                return [*respelled, word, *remaining]
            if not is_flag(word):
                respelled.append(word)
                continue
            flag, equals, value = word.partition("=")
            key = _key(flag)
            negated = key not in flags and not equals and self.is_switch(flag)
            if negated:
                key = key.removeprefix("no").lstrip("_")
            if key not in flags:
                self.error(f"there is no flag {flag}.{suggestion(f'--{key}', (f'--{name}' for name in flags))}")
            option, action = flags[key]
            if action.nargs == 0:
                if equals and value.lower() not in TRUTH:
                    self.error(f'{flag} is true or false, not "{value}"')
                if TRUTH[value.lower()] if equals else not negated:
                    respelled.append(option)
                elif f"no_{key}" in flags:
                    respelled.append(flags[f"no_{key}"][0])
                else:
                    respelled = [earlier for earlier in respelled if earlier != option]
            elif action.nargs is None:
                # Joined to its flag, a value may start with a dash, as in `-scale -1e-3`.
                given = value if equals else next(remaining, None)
                if given is None:
                    self.error(f"{flag} needs a value")
                respelled.append(f"{option}={given}")
            else:
                respelled += [option, value] if equals else [option]
        return respelled
