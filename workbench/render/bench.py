"""Plot the result of `workbench.bench`."""

from typing import TYPE_CHECKING, Any

from workbench.render import plots

if TYPE_CHECKING:
    import pandas as pd


def curve(name: str, frame: "pd.DataFrame") -> Any:
    """Plot throughput against latency, in requests if the server does not count tokens."""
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
        line={"color": plots.BLUE},
        marker={"size": 8},
        cliponaxis=False,
        hovertemplate="%{text}: %{y:.1f} per second, %{x:.2f} s for a request<extra></extra>",
    )
    titles = ("Seconds for a request (median)", f"{unit} per second, all requests")
    return plots.figure(
        [line], f"Throughput and latency of {name}", *titles, height=360, margin={"r": 80, "t": 40}
    )
