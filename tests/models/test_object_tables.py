"""A table's rows come from one version of a served object."""

import pytest
import torch

import workbench
from tests.support import eventually, library, tiny
from workbench.api.tasks.table import run

ASKED = {"data": [f"Row {number}" for number in range(40)], "template": "{item}", "regex": "[a-z]{4}"}


@pytest.fixture
def model(tiny_folder):
    return library.Library(tiny_folder).model


@pytest.fixture
def served(launch, model):
    return launch(model, tokenizer=tiny.byte_tokenizer(), max_batch=4)


def job_across_a_change(served, model, **options):
    job = served.start_map(**ASKED, **options)
    eventually(lambda: job.num_done)
    with served.paused(), torch.no_grad():
        assert job.status == "running"
        model.lm_head.weight.neg_()
    return job


def test_rows_from_before_a_training_step_are_computed_again(served, model, tmp_path):
    old = served.map(**ASKED)
    across = job_across_a_change(served, model, checkpoint=tmp_path / "rows.db").wait()
    assert across.equals(served.map(**ASKED))
    assert not (across.answer == old.answer).any()
    model.lm_head.weight.data.neg_()
    assert served.map(**ASKED, checkpoint=tmp_path / "rows.db").equals(old)
    assert served.last_map._results.counts["reused"]


def test_rows_that_cannot_catch_up_with_the_weights_are_marked(served, model, monkeypatch):
    monkeypatch.setattr(run, "_MAX_PASSES", 1)
    result = (job := job_across_a_change(served, model)).wait()
    is_good = result.error.isna()
    assert 0 < is_good.sum() < len(result)
    assert result.error[~is_good].str.contains("weights have changed").all()
    assert "from other weights" in job._repr_mimebundle_()["text/plain"]
    assert result.answer[is_good].equals(served.map(**ASKED).answer[is_good])
    assert served.last_map._results.counts["reused"] == is_good.sum()


def test_no_row_is_reused_under_a_hook(served, model, tmp_path):
    strength = 0

    def answers():
        return served.map(["a"], "{item}", regex="[a-z]{6}", checkpoint=tmp_path / "rows.db").answer[0]

    plain = answers()
    model.lm_head.register_forward_hook(lambda module, inputs, output: output * (1 - strength))
    assert answers() == plain
    strength = 2
    assert answers() != plain


def test_a_dataset_is_a_table_and_its_class_labels_are_names(launch, tiny_folder):
    import datasets

    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    )
    data, model = (
        datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features),
        launch(tiny_folder),
    )
    assert model.map(data.with_format("torch"), "{text}", max_tokens=3).equals(
        model.map(list("abc"), "{item}", max_tokens=3)
    )
    result = workbench.evaluate(data, "{text}", gold="label", choices=["yes", "no"], models=model)
    assert result.frame.gold.tolist() == ["yes", "no"]
