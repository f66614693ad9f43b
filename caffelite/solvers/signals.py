"""Turns signals into requests, which the training loop takes up between iterations."""

from __future__ import annotations

import signal
import threading
from collections.abc import Mapping
from typing import Any, Literal

Effect = Literal["stop", "snapshot", "none", "interrupt"]


class Requests:
    """While it is entered, the signals in `effects` set its flags, and Ctrl-C waits for the end of the iteration.

    A second Ctrl-C raises at once, so a layer that hangs can still be left. Requests that are `shared` with other
    ranks wait in `heard`, until all ranks set their flags together.
    """

    def __init__(self, shared: bool = False) -> None:
        self.shared = shared
        self.heard: list[Effect] = []
        self.effects: Mapping[int, Effect] = {}
        self.snapshot = self.stop = self.interrupt = False
        self._previous: dict[int, Any] = {}
        self._depth = 0

    def _receive(self, number: int, frame: object) -> None:
        effect = self.effects.get(number, "interrupt")
        ends = ("stop", "interrupt")
        ending = any(each in self.heard for each in ends) if self.shared else self.stop or self.interrupt
        if number == signal.SIGINT and effect in ends and ending:
            raise KeyboardInterrupt
        if effect == "none":
            return
        if self.shared:
            self.heard.append(effect)
        else:
            setattr(self, effect, True)

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth > 1 or threading.current_thread() is not threading.main_thread():
            return
        self._previous = {number: signal.signal(number, self._receive) for number in self.effects}
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a script's own handler stays
            self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._receive)

    def __exit__(self, kind: object, *details: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        while self._previous:
            signal.signal(*self._previous.popitem())
        interrupted, self.interrupt, self.stop = self.interrupt or "interrupt" in self.heard, False, False
        self.heard.clear()
        if interrupted and kind is None:
            raise KeyboardInterrupt
