"""Every host of an MLX pipeline but the first runs this. It reads rank 0's calls from standard input."""

import os
import sys
import threading
import time
from queue import SimpleQueue

import msgspec
import psutil
from msgspec.structs import replace

from workbench.engines import identity
from workbench.engines.rpc.messages import PROTOCOL_VERSION
from workbench.engines.runners.mlx.pipeline import READY, Start, join
from workbench.engines.runners.mlx.runner import MlxRunner
from workbench.engines.telemetry.store import Telemetry
from workbench.planning.sources.engine_folder import for_engines
from workbench.planning.sources.source import Source, is_local
from workbench.types.errors import LaunchError, WorkbenchError
from workbench.types.plan import Plan
from workbench.types.records import Progress
from workbench.types.units import format_bytes

_HEARTBEAT_S = 10


def _listen(lines: SimpleQueue[bytes]) -> None:
    """Queue the lines of standard input, and exit when it closes.

    This runs on a thread, since a rank that waits inside MLX would never notice that rank 0 is gone.
    """
    for line in sys.stdin.buffer:
        lines.put(line)
    os._exit(0)


def _with_own_files(plan: Plan) -> Plan:
    """Return the plan with this host's copy of the checkpoint, which is downloaded if need be."""
    source, options, reported_at = plan.checkpoint.source, plan.options, 0.0

    def report(progress: Progress) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _HEARTBEAT_S:
            reported_at = time.monotonic()
            print(f"Downloading: {format_bytes(progress.done)}", flush=True)

    if (free := psutil.virtual_memory().available) < plan.weights_bytes and not options.force:
        raise LaunchError(
            f"Its layers need {format_bytes(plan.weights_bytes)}, and it has {format_bytes(free)} free."
        )
    if not is_local(source):
        revision = plan.checkpoint.commit or options.revision  # the branch may have moved since
        own = (
            Source(source, options.hub, revision, with_code=options.trust_remote_code)
            .files()
            .download(report)
        )
        is_same = identity.is_same(plan.checkpoint, own)
    elif all(map(os.path.exists, plan.checkpoint.files)):
        own, is_same = plan.checkpoint, identity.changed_file(plan.checkpoint) is None
    else:
        raise LaunchError(f"It does not have {source}.")
    if not is_same:
        raise LaunchError(f"Its {source} holds another model.", "Give every host the same files.")
    return replace(plan, checkpoint=for_engines(own))


def main() -> None:
    lines = SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()
    try:
        if int(lines.get()) != PROTOCOL_VERSION:
            raise LaunchError("It has another version of Workbench.")
        start = msgspec.json.decode(lines.get(), type=Start)
        plan = _with_own_files(start.plan)
        print(READY, flush=True)
        MlxRunner(plan, Telemetry(), group=join(start.ring, start.rank)).follow(iter(lines.get, None))
    except WorkbenchError as error:
        print(error, flush=True)
        time.sleep(1)  # if rank 0 meets the same error, its own message is the clearer
        os._exit(1)
