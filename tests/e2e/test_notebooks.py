import nbformat
from nbclient import NotebookClient

from tests.support import ROOT
from workbench.server.http.keys import resolve_key


def run(name, *checks):
    """`checks` are further cells."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    notebook.cells += map(nbformat.v4.new_code_cell, checks)
    NotebookClient(notebook, timeout=280, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    warnings = [output.text for output in outputs if output.get("name") == "stderr"]
    assert [text for text in warnings if "gemm_4bit" not in text] == []  # bitsandbytes says that on some CPUs
    return notebook, "\n".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)


def test_the_tour_shows_what_it_says():
    _, text = run(
        "tour",
        "assert model.steps().num_requests.max() == 6",
        "assert (reuse.cached_tokens > 200).tolist() == [False, True, False]",
        "assert crowd.num_preemptions.iloc[0] == 0 < crowd.num_preemptions.iloc[-1]",
    )
    assert "Together" in text


def test_a_table_is_labelled_and_charted():
    notebook, text = run(
        "label-a-table",
        "liked, disliked = labels.p_Positive[[0, 2, 3, 5, 8, 10, 11]], labels.p_Positive[[1, 4, 6, 9]]",
        "assert liked.min() > disliked.max()",
        "assert labelled.answer.nunique() == 2",
    )
    assert "12 of 12 rows · 1 failed" in text
    assert "application/vnd.plotly.v1+json" in nbformat.writes(notebook)


def test_the_endpoints_answer_changes_with_the_training():
    _, text = run("train-and-serve", "assert 'Marmalade' in after and 'Marmalade' not in before")
    assert "on the object's own weights" in text


def test_the_quickstart_runs_from_top_to_bottom():
    notebook, text = run("quickstart")
    for expected in (
        "SmolLM2-360M-Instruct: ready",
        "cache",
        "certificate",
        "Chat with",
        ": serving",
        "Jupiter",
    ):
        assert expected in text
    assert notebook.metadata.widgets  # so the next line covers saved widget state
    assert resolve_key(None)[0] not in nbformat.writes(notebook)


def test_three_models_on_one_endpoint_answer_from_the_passages():
    _, text = run("retrieval", "assert '9 pm' in answer(question) and '7' in answer('How much is a ticket?')")
    assert "embedder, reranker, writer" in text
