"""The dashboard panel."""

import time

from workbench.api import running
from workbench.render.cards import card
from workbench.render.page import Bundle
from workbench.widgets import assets, figures
from workbench.widgets.model_panel import ModelPanel
from workbench.widgets.panel import State


class DashboardPanel(ModelPanel):
    _esm = assets.script("dashboard.js")
    _css = assets.styles("dashboard.css")

    _built: tuple[object, State] = (None, {})

    def _build(self) -> State:
        deployment, now = self._deployment, time.time()
        key = (deployment, deployment.info, deployment.telemetry.version, int(2 * now))
        if key != self._built[0]:
            self._built = key, figures.dashboard_state(deployment.telemetry.snapshot(), deployment.info, now)
        return self._built[1]

    def _static(self) -> Bundle:
        """Totals only: other clients' text does not belong in this notebook's file."""
        facts = figures.totals(self._picked.telemetry.snapshot())
        return card(f"Dashboard of {self._picked.name}", "saved", facts, [], classes=self._static_class)


def dashboard(model: str | None = None) -> DashboardPanel:
    """A live view of a model's requests, steps and KV cache, for a notebook."""
    return DashboardPanel(running.find(model))
