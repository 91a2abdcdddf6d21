"""A row for each replica."""

from typing import Any

from workbench.api.moments import Moment, cached_share
from workbench.types.records import RUNNING, Replica
from workbench.widgets.dashboard.figures import RECENT_REQUESTS, speed


def replica_rows(replicas: list[Replica], moment: Moment) -> list[dict[str, Any]]:
    rows = []
    for replica in replicas:
        condition, info = replica.condition, replica.condition.info
        own = [r for r in moment.requests if r.engine_id == replica.name and r.origin != "trial"]
        phases = [record.phase for record in own if not record.finished]
        steps = [step for step in moment.steps[-2000:] if step.engine_id == replica.name]
        where = (info and info.node, info and info.device, condition.pid and f"process {condition.pid}")
        rows.append(
            {
                "name": replica.name,
                "state": "paused" if condition.is_paused else condition.state,
                "about": condition.problem.cause
                if condition.problem
                else " · ".join(map(str, filter(None, where))),
                "speed": round(speed(steps, moment.time))
                if steps or (info and "steps" in info.capabilities)
                else None,
                "running": (num_running := sum(phase in RUNNING for phase in phases)),
                "waiting": len(phases) - num_running,
                "cached": cached_share(own[-RECENT_REQUESTS:]),
            }
        )
    return rows
