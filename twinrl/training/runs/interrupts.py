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
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if self.requested and failure is None:
            self._deliver(self._signal)

    def _note(self, number: int, _frame: object) -> None:
        # Launchers repeat SIGTERM, so only a person's second Ctrl-C cuts the checkpoint short.
        if number == self._signal == signal.SIGINT:
            self._deliver(number)
        self.requested, self._signal = True, number

    def _deliver(self, number: int) -> None:
        if not callable(self._earlier[number]):
            raise SystemExit(128 + number)
        self._earlier[number](number, None)
