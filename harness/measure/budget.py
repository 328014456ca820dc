"""Shares the GPU's memory among processes that run side by side."""

import threading
from collections.abc import Callable


class Budget:
    def __init__(self, total: int) -> None:
        self._total = total
        self._taken = 0
        self._changed = threading.Condition()

    def take(self, amount: int) -> Callable[[object], None]:
        """Wait until `amount` is free, or all is. Return the callback that gives it back."""
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + amount <= self._total)
            self._taken += amount

        def give_back(_: object) -> None:
            with self._changed:
                self._taken -= amount
                self._changed.notify_all()

        return give_back
