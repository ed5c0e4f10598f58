"""The process of one seed: `twinrl`, which stops with a checkpoint when its standard input closes.

The parent closes that pipe to stop the run, and the system closes it if the parent is killed. Unlike a signal from
another process, this also works on Windows.
"""

import os
import signal
import threading

from twinrl.cli.main import main


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    # The pipe gets a number of its own, so that nothing else in this process waits on it.
    threading.Thread(target=_stop_when_closed, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    main()
