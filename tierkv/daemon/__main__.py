"""The process of a daemon that an engine starts. Its arguments are the socket's path, the socket and the lock."""

import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from tierkv.daemon.process import prepare_to_serve


def main(path: str, listener: str, lock: str) -> None:
    if os.fork():
        return
    faulthandler.enable(all_threads=False)
    prepare_to_serve()
    os.sched_setaffinity(0, range(os.cpu_count() or 1))  # The thread that started it may be tied to one core.
    from tierkv.daemon.shares import Shares

    shares = Shares(socket.socket(fileno=int(listener)), Path(path), lambda: os.close(int(lock)))
    (log := logging.getLogger("tierkv")).addHandler(shares.log)
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=shares.stop).start())
    shares.run()
    os._exit(0)  # A thread may be stuck on a disk.


if __name__ == "__main__":
    main(*sys.argv[1:])
