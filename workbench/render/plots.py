"""All plotly figures share this style, which is legible on light and dark themes."""

from html import escape
from typing import Any

# Okabe and Ito's color-blind-safe palette, as in the panels.
BLUE, ORANGE, GREEN, GRAY = "#2378c9", "#e69f00", "#009e73", "#a8a8a8"
SERIES_COLORS = (BLUE, ORANGE, GREEN, "#cc79a7", "#56b4e9", "#d55e00")
PHASE_COLORS = {
    "queued": GRAY,
    "sent": ORANGE,
    "encoding": GREEN,
    "prefill": ORANGE,
    "decode": BLUE,
    "preempted": "#cc79a7",
}
PAGE_START = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width"><title>'
)
_INK, _GRID = "#858585", "rgba(128, 128, 128, 0.25)"


def figure(traces: list[Any], title: str, x_title: str, y_title: str, **layout: Any) -> Any:
    import plotly.graph_objects as go

    axis = {"rangemode": "tozero", "gridcolor": _GRID, "zerolinecolor": _GRID, "automargin": True}
    shared = {
        "template": "none",
        "title": {"text": escape(title), "x": 0.01, "font": {"size": 14}},
        "xaxis": axis | {"title": x_title},
        "yaxis": axis | {"title": y_title},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "font": {"color": _INK},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
        "height": 300,
        "margin": {"l": 60, "r": 20, "t": 56, "b": 50},
    }
    return go.Figure(traces, shared).update_layout(**layout)


def page(title: str, head_html: str, figures: list[Any], static_html: str) -> str:
    """Return a standalone HTML page of figures, with plotly's script embedded once.

    `static_html` stands in for them where no script may run, as in JupyterLab's viewer.
    """
    parts = (
        figure.to_html(full_html=False, include_plotlyjs=index == 0, config={"displaylogo": False})
        for index, figure in enumerate(figures)
    )
    style = (
        ":root { color-scheme: light dark; --jp-ui-font-color1: CanvasText; --jp-layout-color0: Canvas; "
        f"--jp-ui-font-color2: {_INK} }} body {{ max-width: 960px; margin: 24px auto; padding: 0 12px }} "
        "body .wb div.wb-card { max-width: none; margin-bottom: 16px }"
    )
    body = f"{head_html}<noscript>{static_html}</noscript>{''.join(parts)}"
    return f"{PAGE_START}{escape(title)}</title><style>{style}</style><body>{body}</body></html>"
