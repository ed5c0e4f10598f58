"""Put off Ctrl-C and SIGTERM until a run has saved itself."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """Inside the block, the first signal only sets `requested`. It takes effect when the block ends.

        with Interrupts() as interrupts:
            while steps < total and not interrupts.requested:
                ...
            save_checkpoint()

    Ctrl-C then raises `KeyboardInterrupt`, and SIGTERM `SystemExit(143)`, unless the program has handlers of
    its own. A second Ctrl-C does not wait. Outside the main thread this does nothing.
    """

    def __init__(self) -> None:
        self.requested = False
        self._signal = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self.requested and failure is None:
            self._deliver(self._signal)

    def _handle(self, number: int, _frame: object) -> None:
        # Launchers repeat SIGTERM, so only a person's second Ctrl-C cuts the checkpoint short.
        if number == self._signal == signal.SIGINT:
            self._deliver(number)
        self.requested = True
        self._signal = number

    def _deliver(self, number: int) -> None:
        """Do what the signal would have done outside the block."""
        if not callable(self._previous_handlers[number]):
            raise SystemExit(128 + number)
        self._previous_handlers[number](number, None)
