"""Compute the dashboard's table of replicas."""

from typing import Any

from workbench.api.records.snapshots import Snapshot, cached_share
from workbench.types.records import RUNNING, Replica
from workbench.widgets.dashboard.figures import RECENT_REQUESTS, speed


def replica_rows(replicas: list[Replica], snapshot: Snapshot) -> list[dict[str, Any]]:
    rows = []
    for replica in replicas:
        status, info = replica.engine_status, replica.engine_status.info
        own = [r for r in snapshot.requests if r.engine_id == replica.name and r.origin != "trial"]
        phases = [record.phase for record in own if not record.finished]
        steps = [step for step in snapshot.steps[-2000:] if step.engine_id == replica.name]
        where = (info and info.node, info and info.device, status.pid and f"process {status.pid}")
        rows.append(
            {
                "name": replica.name,
                "state": "paused" if status.is_paused else status.state,
                "about": status.problem.cause
                if status.problem
                else " · ".join(map(str, filter(None, where))),
                "speed": round(speed(steps, snapshot.time))
                if steps or (info and "steps" in info.capabilities)
                else None,
                "running": (num_running := sum(phase in RUNNING for phase in phases)),
                "waiting": len(phases) - num_running,
                "cached": cached_share(own[-RECENT_REQUESTS:]),
            }
        )
    return rows
