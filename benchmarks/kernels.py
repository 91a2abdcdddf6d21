"""Run a benchmark's code in a real kernel."""

import nbformat
from nbclient import NotebookClient


def printed_by(cell: str) -> list[str]:
    """The lines that it prints, in a fresh kernel."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    outputs = NotebookClient(notebook).execute().cells[0].outputs
    return "".join(output.text for output in outputs if output.get("name") == "stdout").splitlines()
