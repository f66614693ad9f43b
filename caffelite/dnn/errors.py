"""Errors that a program's `except cv2.error` catches, as `except CaffeError` does."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from caffelite.errors import CaffeError, import_extra

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)


def opencv() -> ModuleType:
    return import_extra("cv2", "opencv", "this part of caffelite.dnn", package="opencv-python-headless")


@functools.cache
def _error_class(theirs: type[Exception]) -> type[CaffeError]:
    class error(CaffeError, theirs):  # type: ignore[misc, valid-type]
        __qualname__ = "error"
        msg = err = property(str)
        code, file, func, line = -2, "", "", 0  # OpenCV's "unspecified error"

        def __reduce__(self) -> tuple[Any, ...]:
            return _unpickled, self.args, vars(self)

    return error


def _unpickled(*arguments: object) -> CaffeError:
    return _error_class(opencv().error)(*arguments)


def with_opencv_errors(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        try:
            return function(*arguments, **named)
        except CaffeError as error:
            # A program that has not imported OpenCV cannot be waiting for its errors.
            if type(error) is CaffeError and (cv2 := sys.modules.get("cv2")):
                error.__class__ = _error_class(cv2.error)
            raise

    return call


def methods_with_opencv_errors(cls: _Class) -> _Class:
    for name, member in list(vars(cls).items()):
        if isinstance(member, property):
            setattr(cls, name, property(*(own and with_opencv_errors(own) for own in (member.fget, member.fset))))  # type: ignore[arg-type]
        elif callable(member) and (name == "__init__" or not name.startswith("_")):
            setattr(cls, name, with_opencv_errors(member))
    return cls
