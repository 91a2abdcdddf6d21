"""A sweep's curve."""

from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_INK, _GRID, _ACCENT = "#858585", "rgba(128, 128, 128, 0.25)", "#2378c9"  # legible on light and on dark


def curve(name: str, frame: "pd.DataFrame") -> Any:
    import plotly.graph_objects as go

    unit, column = (
        ("Tokens", "tokens_per_s") if frame["tokens_per_s"].notna().any() else ("Requests", "requests_per_s")
    )
    line = go.Scatter(
        x=frame["latency_s"].tolist(),
        y=frame[column].tolist(),
        text=[f"{level} at once" for level in frame.index],
        mode="lines+markers+text",
        textposition="bottom right",
        line={"color": _ACCENT},
        marker={"size": 8},
        cliponaxis=False,
        hovertemplate="%{text}: %{y:.1f} per second, %{x:.2f} s for a request<extra></extra>",
    )
    axis = {"rangemode": "tozero", "gridcolor": _GRID, "zerolinecolor": _GRID}
    layout = {
        "template": "none",
        "title": {"text": f"Throughput and latency of {escape(name)}", "x": 0.01, "font": {"size": 14}},
        "xaxis": axis | {"title": "Seconds for a request (median)"},
        "yaxis": axis | {"title": f"{unit} per second, all requests"},
        "font": {"color": _INK},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "height": 360,
        "margin": {"l": 60, "r": 80, "t": 40, "b": 50},
    }
    return go.Figure(line, layout)
