"""The shipped notebooks. Each cell runs twice in a row, and after each run its text must be true."""

import json
import subprocess
import sys

import httpx
import nbformat
from nbclient import NotebookClient

from tests.support import ROOT
from workbench.server.http.keys import resolve_key

# For each notebook: a part of a cell, and the checks of what the text says about that cell.
CLAIMS = {
    "tour": {
        "%llm launch": ["model._deployment.info.num_blocks == 48"],
        "In a row": [
            "(lanes := model.requests().tail(12)).finished[:5].lt(lanes.submitted.shift(-1)[:5]).all()",
            "lanes.first_token[6:].max() < lanes.finished[6:].min()",
        ],
        "groupby": ["{1, 6} <= set(_.index)"],
        "reuse = ": ["(reuse.cached_tokens > 200).tolist() == [False, True, False]"],
        "crowd = ": ["crowd.num_preemptions.iloc[0] == 0 < crowd.num_preemptions.iloc[-1]"],
        "report = ": ["len(report.figures) == 5"],
    },
    "label-a-table": {
        "--over reviews": [
            "labels.p_Positive[[0, 2, 3, 5, 8, 10, 11]].min() > labels.p_Positive[[1, 4, 6, 9]].max()",
            "labels.error.notna().tolist() == reviews.review.isna().tolist()",
        ],
        "px.histogram": ["(len(labelled), labelled.answer.nunique()) == (11, 2)"],
        "schema=Verdict": ["_.mood.isin(['happy', 'angry']).sum() == 4"],
        "model.stop()": ["model.status == 'stopped'"],
    },
    "train-and-serve": {
        "--object model": [
            "served._deployment.live_model.model is trainer.model and served.status == 'ready'"
        ],
        "before = ask()": ["'Marmalade' not in before"],
        "served.paused()": ["'Marmalade' in after"],
        "served.stop()": ["served.status == 'stopped' and 'stopped' in repr(endpoint)"],
    },
    "quickstart": {
        "--into reply": ["'certificate' in reply.text"],
        "%llm chat": ["panel.messages == []"],
        "model.stream": [
            "(lanes := model.requests().tail(8)).first_token.max() < lanes.finished.min()",
            "(lanes.cached_tokens > 64).sum() >= 7",
        ],
        "largest planet": ["'Jupiter' in answer.choices[0].message.content"],
    },
    "service": {
        "def answer": ["'7' in answer(questions[0])"],
        "failed = ": ["'temperature' in _.error"],
        "fixed = ": ["fixed['usage']['completion_tokens']"],
        "result = ": ["result.best.name >= 1 and not result.frame.errors.any()"],
        "endpoint.save": ["writer.info.revision in Path('serve.toml').read_text()"],
    },
    "best-prompt": {
        "result = ": ["result.summary.left_out.tolist() == [6] * 3 and result.best.score > 0.6"],
        "mistakes = ": ["len(mistakes) == round(42 * (1 - result.best.score))"],
        "labelled = ": ["len(labelled) == 48 and labelled.guess.notna().all()"],
    },
    "look-inside": {
        "along = ": ["along[0] > along[1]"],
        "steered = ": ["steered.text.nunique() == 3"],
        "preference = ": ["preference.is_monotonic_increasing and preference.is_unique"],
        "reply = ": [
            "len(reply.captured['resid_post.16']) == reply.usage.prompt_tokens + len(reply.token_ids)"
        ],
        "lens = ": ["'Paris' in lens.text"],
    },
    "retrieval": {
        "vectors = ": ["len(vectors) == 8 and abs((vectors**2).sum(axis=1) - 1).max() < 1e-4"],
        "nearest = ": ["'9 pm' in _.document.iloc[0]"],
        "def answer": ["'9 pm' in answer(question) and '7' in answer('How much is a ticket?')"],
    },
}


def run_each_cell_twice(name, folder=ROOT / "notebooks"):
    """Return the notebook as it is afterwards, and the text of its outputs."""
    notebook, unused = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4), set(CLAIMS[name])
    cells = []
    for source in (cell.source for cell in notebook.cells if cell.cell_type == "code"):
        parts = [part for part in CLAIMS[name] if part in source]
        cells += 2 * [source, *(f"assert {claim}" for part in parts for claim in CLAIMS[name][part])]
        unused -= set(parts)
    assert not unused
    notebook.cells = list(map(nbformat.v4.new_code_cell, cells))
    NotebookClient(notebook, timeout=280, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.outputs]
    warnings = [output.text for output in outputs if output.get("name") == "stderr"]
    assert [text for text in warnings if "gemm_4bit" not in text] == []  # bitsandbytes says that on some CPUs
    return notebook, "\n".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)


def test_no_notebook_is_left_out():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == set(CLAIMS)


def test_the_tour_shows_what_it_says():
    _, text = run_each_cell_twice("tour")
    assert text.count("Together") == 2


def test_a_table_is_labelled_and_charted():
    notebook, text = run_each_cell_twice("label-a-table")
    assert text.count("12 of 12 rows · 1 failed") == 2
    assert "application/vnd.plotly.v1+json" in nbformat.writes(notebook)


def test_the_endpoints_answer_changes_with_the_training():
    _, text = run_each_cell_twice("train-and-serve")
    assert text.count("on the object's own weights") == 2


def test_the_quickstart_runs_from_top_to_bottom():
    notebook, text = run_each_cell_twice("quickstart")
    for expected in ("SmolLM2-360M-Instruct: ready", "Chat with", "/v1: saved"):
        assert text.count(expected) == 2
    assert notebook.metadata.widgets  # so the next line covers saved widget state
    assert resolve_key(None)[0] not in nbformat.writes(notebook)


def test_three_models_on_one_endpoint_answer_from_the_passages():
    _, text = run_each_cell_twice("retrieval")
    assert text.count("embedder, reranker, writer") == 2


def test_three_prompts_are_compared_and_the_winner_labels_the_table():
    _, text = run_each_cell_twice("best-prompt")
    assert text.count("Rows without a gold label are left out: 6.") == 2


def test_a_direction_steers_and_the_lens_opens():
    _, text = run_each_cell_twice("look-inside")
    assert text.count("Tokens of") == 2


def test_a_fresh_process_serves_the_saved_config_with_the_same_answers(tmp_path):
    run_each_cell_twice("service", tmp_path)
    calls = map(json.loads, (tmp_path / "traffic.jsonl").read_text().splitlines())
    answered = {json.dumps(call["body"]): call for call in calls if call["status"] == 200}.values()
    command = [sys.executable, "-m", "workbench", "serve", "--config", tmp_path / "serve.toml", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stdout if "Serving at" in line).split()[2]
            with httpx.Client(
                base_url=url, headers={"X-Api-Key": resolve_key(None)[0]}, trust_env=False
            ) as http:
                for call in answered:
                    again = http.post(call["url"], json=call["body"], timeout=60).json()
                    [field] = again.keys() & {"choices", "data", "results"}
                    assert again[field] == call["response"][field]
        finally:
            server.terminate()
    assert {call["model"] for call in answered} == {"embedder", "reranker", "writer"}
