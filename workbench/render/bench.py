"""Plot the result of `workbench.bench`."""

from collections.abc import Iterable
from html import escape
from itertools import cycle
from typing import TYPE_CHECKING, Any

from workbench.render import plots

if TYPE_CHECKING:
    import pandas as pd

_TITLES = {
    "first_token_s": "Seconds to the first token (median)",
    "first_token_p95_s": "Seconds to the first token (95th percentile)",
    "latency_s": "Seconds for a request (median)",
    "latency_p95_s": "Seconds for a request (95th percentile)",
    "request_tokens_per_s": "Tokens per second of one request (median)",
    "tokens_per_s": "Tokens per second, all requests",
    "requests_per_s": "Requests per second",
}
_THROUGHPUTS = ("tokens_per_s", "requests_per_s")


def label_of(row: Any, varied: Iterable[str]) -> str:
    return ", ".join([row["model"], *(f"{name}={row[name]}" for name in varied)])


def load_words(kind: object, level: Any) -> str:
    return f"{level:g} per second" if kind == "rate" else f"{level} at once"


def curve(frame: "pd.DataFrame", varied: list[str], target: dict[str, float]) -> Any:
    """Plot throughput against latency, in the target's own measures if there is one."""
    x = next((name for name in target if name not in _THROUGHPUTS), "latency_s")
    counted = "tokens_per_s" if frame["tokens_per_s"].notna().any() else "requests_per_s"
    y = next((name for name in target if name in _THROUGHPUTS), counted)
    labels = [label_of(row, varied) for row in frame.to_dict("records")]
    names = list(dict.fromkeys(labels))
    lines = [
        _line(frame.loc[[label == name for label in labels]], name, x, y, color)
        for name, color in zip(names, cycle(plots.SERIES_COLORS), strict=False)
    ]
    title = "Throughput and latency" + ("" if names[1:] else f" of {names[0]}")
    layout = {"height": 360, "margin": {"r": 80, "t": 40}, "showlegend": bool(names[1:])}
    figure = plots.figure(lines, title, _TITLES[x], _TITLES[y], **layout)
    figure.update_layout(legend={"x": 0, "xanchor": "left", "y": -0.2, "yanchor": "top"})
    style = {"line": {"color": plots.GRAY, "dash": "dash"}, "annotation_text": "target"}
    if x in target:
        figure.add_vline(target[x], **style)
    if y in target:
        figure.add_hline(target[y], **style)
    return figure


def _line(runs: "pd.DataFrame", name: str, x: str, y: str, color: str) -> Any:
    """Draw one variant's runs. A hollow point misses the target, and a star marks a rough percentile."""
    import plotly.graph_objects as go

    stars = ["*" if is_few and "p95" in x else "" for is_few in runs["few_requests"]]
    return go.Scatter(
        x=runs[x].tolist(),
        y=runs[y].tolist(),
        name=escape(name),
        text=[
            load_words(runs.index.name, level) + star for level, star in zip(runs.index, stars, strict=True)
        ],
        mode="lines+markers+text",
        textposition="bottom right",
        line={"color": color},
        marker={
            "size": 9,
            "symbol": ["circle-open" if met is False else "circle" for met in runs["meets_target"].tolist()],
        },
        cliponaxis=False,
        hovertemplate="%{text}: %{y:.1f} per second, at %{x:.2f}<extra></extra>",
    )
