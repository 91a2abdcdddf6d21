import nbformat
from nbclient import NotebookClient

from tests.support import ROOT
from workbench.server.keys import resolve_key


def test_the_quickstart_runs_from_top_to_bottom():
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=280, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "\n".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)
    for expected in (
        "SmolLM2-360M-Instruct: ready",
        "cache",
        "certificate",
        "Chat with",
        ": serving",
        "Jupiter",
    ):
        assert expected in text
    assert [output for output in outputs if output.get("name") == "stderr"] == []
    assert notebook.metadata.widgets  # so the next line covers saved widget state
    assert resolve_key(None)[0] not in nbformat.writes(notebook)
