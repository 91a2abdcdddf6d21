"""What a launch would do."""

import os
from typing import TYPE_CHECKING, Any, Unpack

from workbench.api.commands.launch import LaunchRequest
from workbench.api.inputs.arguments import LaunchArguments
from workbench.api.inputs.files import explaining_files
from workbench.engines import registry
from workbench.render.page import Bundle
from workbench.render.plan import EngineFit, plan_card
from workbench.types.errors import WorkbenchError
from workbench.types.plan import Plan

if TYPE_CHECKING:
    import pandas as pd


class LaunchPlan:
    """`engine` is the one that a launch would take, or None if it would be refused. `reason` says why."""

    def __init__(self, name: str, chosen: Plan | None, reason: str, fits: list[EngineFit]) -> None:
        self.engine = chosen.engine if chosen else None
        self.reason = reason
        self._name, self._fits = name, fits

    @property
    def engines(self) -> "pd.DataFrame":
        """A row for each engine: whether it is usable or why not, and its sizes in bytes and tokens."""
        import pandas as pd

        rows = {fit.engine: fit.figures() for fit in self._fits}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("engine").convert_dtypes()

    def __repr__(self) -> str:
        return self._repr_mimebundle_()["text/plain"]

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return plan_card(self._name, self.engine, self.reason, self._fits)


def plan(source: str | os.PathLike[str] | Any, **options: Unpack[LaunchArguments]) -> LaunchPlan:
    """What `launch` would do with the same arguments, and what each other engine would.

    It reads only the config and the files' headers, and downloads no weights.
    """
    with explaining_files():
        request = LaunchRequest(source, options)
        planner = request.planner
        planner.check_readable()
        chosen: Plan | None = None
        try:
            chosen, reason = request.choose()
        except WorkbenchError as error:
            reason = str(error)

        def fit_of(engine: str) -> EngineFit:
            try:
                found = chosen if chosen and chosen.engine == engine else planner.plan_for(engine)
                return EngineFit(engine, found, planner.download_bytes(engine))
            except WorkbenchError as error:
                return EngineFit(engine, problem=str(error))

        return LaunchPlan(request.name, chosen, reason, list(map(fit_of, registry.names())))
