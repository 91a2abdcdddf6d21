"""The worker's process hosts one engine until the kernel is gone."""

import faulthandler
import signal
import socket
import sys
import threading

from workbench.engines import factory
from workbench.engines.worker.parent_watch import end_group, end_with_parent
from workbench.engines.worker.server import WorkerServer


def main() -> None:
    faulthandler.register(signal.SIGUSR1)
    parent_pid, descriptor = map(int, sys.argv[1:])
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    server = WorkerServer(connection, factory.start_in_process)
    threading.Thread(target=end_with_parent, args=(parent_pid, server.report_failure), daemon=True).start()
    server.serve()
    end_group()
