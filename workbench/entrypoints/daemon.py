"""The daemon's process detaches from the kernel, and serves one kept model."""

import os
import signal
import socket
import sys
import threading
from pathlib import Path

from workbench.engines import factory
from workbench.engines.daemon import sockets
from workbench.engines.daemon.server import Daemon, DaemonConnection


def main() -> None:
    _, descriptor, file, linger_s = sys.argv[1:]
    if os.fork():  # a kernel that shuts down ends its children
        os._exit(0)
    connection, path = socket.socket(fileno=int(descriptor)), Path(file)
    connection.set_inheritable(False)
    launcher = DaemonConnection(connection)
    if plan := launcher.receive_plan():
        listener = sockets.listen(path)
        daemon = Daemon(plan, factory.supervise)
        signal.signal(signal.SIGTERM, lambda *_: daemon.request_stop())
        threading.Thread(target=daemon.accept_forever, args=(listener,), daemon=True).start()
        launcher.start(daemon)
        daemon.wait_until_unused(float(linger_s))
        sockets.clear(path)
        daemon.close()
    sockets.clear(path)
    os._exit(0)
