"""A model's recent work as figures, to look at or to send on."""

import os
import time
from pathlib import Path
from typing import Any

from workbench.api.deployment import Deployment
from workbench.api.inputs.files import users_file, write_whole
from workbench.api.records.snapshots import totals
from workbench.render import cards, plots, report
from workbench.render.page import Bundle, in_notebook


class Report:
    """`figures` has what the engine's records allow of timeline, latency, throughput, batch, cache."""

    def __init__(self, deployment: Deployment) -> None:
        records, info = deployment.telemetry.snapshot(), deployment.info
        requests = [record for record in records.requests if record.origin != "trial"]
        self._title = f"Report on {deployment.name}"
        self._facts = (cards.engine_facts(info) if info else {}) | totals(requests)
        self.figures: dict[str, Any] = report.figures(requests, records, info, time.time())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML file that needs no network."""
        with users_file(path) as file:
            write_whole(file, plots.page(self._title, self._card()["text/html"], list(self.figures.values())))
            return file

    def __repr__(self) -> str:
        return self._card()["text/plain"]

    def _card(self) -> Bundle:
        return cards.card(
            self._title, "", self._facts, [] if self.figures else ["No request has been made yet."]
        )

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._card(), raw=True)
        if in_notebook():  # elsewhere, plotly opens a browser
            for figure in self.figures.values():
                display(figure)
