"""Keep launches that run at the same time from taking the same name, or the same memory."""

import os
import time
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import TypeVar

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.engines.daemon.sockets import NameLock
from workbench.render.failure import fold_logs_below_errors
from workbench.render.progress import ProgressDisplay
from workbench.types.interrupts import with_cleanup
from workbench.types.plan import Plan
from workbench.types.records import Progress

Result = TypeVar("Result")

_POLL_S = 0.05
# No lock guards these, since an interrupt could leave one held. Each change is one operation of a dict.
_names: dict[str, "Claim"] = {}
_plans: dict["Claim", Plan] = {}  # of those that load, the earliest first
os.register_at_fork(after_in_child=_names.clear)
os.register_at_fork(after_in_child=_plans.clear)


class Claim:
    """A Claim holds a name for one launch, and the plan's memory while the model loads."""

    def __init__(self, name: str, bar: ProgressDisplay, *, is_kept: bool = False) -> None:
        self.name, self.bar = name, bar
        self.has_waited = False
        self._name_lock = NameLock(name) if is_kept else None
        self._counted: list[Deployment] = []

    def run(self, work: Callable[[], Result]) -> Result:
        """Take the name, call `work`, and give everything up again. The progress display is closed."""

        def take_and_work() -> Result:
            fold_logs_below_errors()
            self._wait_until(lambda: _names.setdefault(self.name, self) is self, "another launch of it")
            if self._name_lock:
                self._wait_until(self._name_lock.try_to_take, "another kernel's launch of it")
            self._counted = _loaded_models()
            return work()

        return with_cleanup(take_and_work, self._give_up)

    def reserve(self, plan: Plan) -> bool:
        """Return whether the plan also fits beside the models that have begun to load since it was made.

        If it does not, first wait until those have loaded, so that a new plan sees what they took.
        """
        _plans[self] = plan
        loading = _plans.copy()
        earlier = list(takewhile(lambda claim: claim is not self, loading))
        names = {claim.name for claim in loading}
        new = [each.plan for each in _loaded_models() if each not in self._counted and each.name not in names]
        if _fits_beside(plan, [*new, *map(loading.__getitem__, earlier)]):
            return True
        del _plans[self]
        self._wait_until(
            lambda: not any(claim in _plans for claim in earlier),
            f"{', '.join(claim.name for claim in earlier)} to load, to see what memory is left",
        )
        self._counted = _loaded_models()
        return False

    def _wait_until(self, condition: Callable[[], bool], what: str) -> None:
        while not condition():
            self.has_waited = True
            self.bar.show(Progress(f"Waiting for {what}"))
            time.sleep(_POLL_S)

    def _give_up(self) -> None:
        _plans.pop(self, None)
        if self._name_lock:
            self._name_lock.release()
        if _names.get(self.name) is self:
            del _names[self.name]
        self.bar.close()


def _loaded_models() -> list[Deployment]:
    return [
        deployment
        for deployment in running.deployments()
        if deployment.takes_requests and deployment.has_own_engine
    ]


def _fits_beside(plan: Plan, others: list[Plan]) -> bool:
    taken = Counter[str]()
    for other in others:
        for device in other.devices:
            taken[device.id] += other.memory_bytes // len(other.devices)
    return all(
        not taken[device.id] or taken[device.id] + plan.memory_bytes // len(plan.devices) <= device.free_bytes
        for device in plan.devices
    )
