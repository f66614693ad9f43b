"""An argparse parser that also reads every spelling of gflags, which Caffe's tools use."""

from __future__ import annotations

import argparse
import os
import re
from typing import Any, NoReturn

from caffelite.errors import CaffeError, require, suggestion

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


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def _glog_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="caffelite", add_help=False)
    parser.add_argument("--minloglevel", type=int)
    parser.add_argument("--log_dir", default=os.environ.get("GLOG_log_dir"))  # noqa: SIM112
    for name in IDLE_GLOG_SWITCHES:
        parser.add_argument(f"--{name}", action="store_true", default=argparse.SUPPRESS)
    for name in IDLE_GLOG_VALUES:
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS)
    return parser


def _subparsers(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    choosers = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    return [subparser for chooser in choosers for subparser in chooser.choices.values()]


def _declared(parser: argparse.ArgumentParser) -> dict[str, tuple[str, argparse.Action]]:
    """Each flag's name, with the spelling that argparse knows it by and its action."""
    flags = {key: flag for subparser in _subparsers(parser) for key, flag in _declared(subparser).items()}
    return flags | {_key(option): (option, action) for option, action in parser._option_string_actions.items()}


class _Help(argparse.HelpFormatter):
    """Wraps a description's prose to the terminal, and keeps paragraphs with indented lines, such as examples."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        wrap = super()._fill_text
        paragraphs = text.strip("\n").split("\n\n")
        return "\n\n".join(part if re.search(r"(?m)^ ", part) else wrap(part, width, indent) for part in paragraphs)


class Parser(argparse.ArgumentParser):
    """Reads `-x v`, `--x=v`, `--nox` and `--x=false`, with dashes or underscores, and raises on a bad line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"formatter_class": _Help, "allow_abbrev": False, **settings})

    def error(self, message: str) -> NoReturn:
        raise CaffeError(f"{message}{'' if message.endswith(('.', '?')) else '.'} See {self.prog} --help.")

    def is_switch(self, word: str) -> bool:
        """Whether the word is a flag that takes no value."""
        flags = _declared(_glog_parser()) | _declared(self)
        found = flags.get(_key(word)) or flags.get(_key(word).removeprefix("no").lstrip("_"))
        return found is not None and found[1].nargs == 0

    def parse(self, words: list[str]) -> argparse.Namespace:
        """The command's arguments, with `minloglevel` and `log_dir`, which every command takes."""
        glog = _glog_parser()
        own_flags = _declared(self)
        glog_options = {option for key, (option, _) in _declared(glog).items() if key not in own_flags}
        words = self._respell(words, _declared(glog) | own_flags)
        logging = glog.parse_args([word for word in words if word.partition("=")[0] in glog_options])
        words = [word for word in words if word.partition("=")[0] not in glog_options]
        args = self.parse_args(words) if _subparsers(self) or "--" in words else self.parse_intermixed_args(words)
        return argparse.Namespace(**vars(logging) | vars(args))

    def _respell(self, words: list[str], flags: dict[str, tuple[str, argparse.Action]]) -> list[str]:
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
