"""`workbench.evaluate`: its scores, what it computes, and its panel."""

import json

import numpy as np
import pandas as pd
import pydantic
import pytest

import workbench
from tests.support import command, eventually, scripted_engine
from tests.support.echo import answering
from workbench import WorkbenchError
from workbench.evaluation import statistics

TABLE = pd.DataFrame(
    {"text": ["yes", "no"] * 10, "label": [" Yes", "NO "] * 10}, index=range(100, 120)
).assign(number=range(20))
PROMPTS = {"right": "{number} <{text}>", "constant": "{number} {text} <yes>"}


def evaluate(data=TABLE, prompts=PROMPTS, asked=None, **options):
    with answering(str, asked):
        return workbench.evaluate(data, prompts, **{"gold": "label"} | options)


def test_the_best_is_named_only_if_the_rows_can_tell(model):
    result = evaluate()
    assert result.summary.score.tolist() == [1, 0.5]
    assert result.best.prompt == "right"
    assert "“right” is better than each of the others" in repr(result)
    assert result.frame.query("score == 0").index.tolist() == list(range(101, 120, 2))
    assert "cannot tell it apart from “constant”" in repr(evaluate(TABLE[:6]))
    assert statistics.are_significant([0.03, 0.03, 0.001]) == [False, False, True]


def test_failed_rows_are_wrong_and_unlabelled_ones_are_left_out(model):
    data = pd.DataFrame({"text": ["1", None, "3", "4"], "label": [1.0, 2.0, np.nan, " "]})
    result = evaluate(data, "<{text}>")
    assert result.summary[["score", "errors", "rows", "left_out"]].to_numpy().tolist() == [[0.5, 1, 2, 2]]
    assert "left out: 2" in repr(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": ["yes", "maybe"]}, "'NO ' of row 101 is not among the choices, nor are those of 9 more"),
        ({"gold": "lable"}, "Did you mean label"),
        ({"gold": None}, "nothing to score"),
        ({"prompts": PROMPTS | {"last": "{txet}"}}, "The prompt 'last'"),
        ({"vary": {"temperature": [0, -1]}}, "temperature"),
        ({"n": 2}, "for an evaluation"),
    ],
)
def test_a_mistake_is_named_before_any_work(model, options, message):
    with pytest.raises(WorkbenchError, match=message):
        evaluate(**options)
    assert "map" not in set(model.requests().origin)


def test_a_schema_is_scored_by_field(model):
    class Label(pydantic.BaseModel):
        topic: str
        stars: int

    data = [
        {"said": json.dumps({"topic": "Price", "stars": at}), "topic": "price", "stars": 1.0} for at in (1, 2)
    ]
    [row] = evaluate(data, "<{said}>", gold=["topic", "stars"], schema=Label).summary.itertuples()
    assert (row.score, row.score_topic, row.score_stars) == (0.75, 1, 0.5)


def test_only_what_is_new_is_computed_also_after_a_metric_has_failed(
    model, launch, scripted_folder, tmp_path
):
    asked, file = [], tmp_path / "answers.db"
    with pytest.raises(WorkbenchError, match="metric failed on row 100"):
        evaluate(asked=asked, metric=lambda answer, gold: 1 / 0, checkpoint=file)
    first = evaluate(asked=asked, metric=lambda answer, gold: len(answer), checkpoint=file)
    assert first.summary.score.tolist() == [2.5, 3]
    assert len(asked) == 40
    evaluate(prompts=PROMPTS | {"new": "{number} <{text}>?"}, asked=asked, checkpoint=file)
    assert len(asked) == 60
    model.stop()
    launch(scripted_folder)
    assert evaluate(asked=asked, checkpoint=file).summary.prompt_tokens.equals(first.summary.prompt_tokens)
    assert len(asked) == 60
    evaluate(prompts="<{text}> {number}", asked=asked)
    evaluate(prompts=["<{text}> {number}", "<{text}>, {number}"], asked=asked)
    assert len(asked) == 100


def test_models_and_settings_multiply(model, launch, scripted_folder):
    other = launch(scripted_folder, name="other")
    summary = evaluate(models=[model, other], vary={"max_tokens": [2, 9]}).summary
    assert len(summary.drop_duplicates(["prompt", "model", "max_tokens"])) == 8
    assert summary.query("max_tokens == 9").errors.sum() == 0 < summary.errors.sum()


def test_a_traffic_file_shows_which_model_answers_like_the_original(
    model, launch, scripted_folder, tmp_path, client
):
    twin = launch(scripted_folder, name="twin")
    launch(scripted_engine.save(tmp_path / "other", seed=1))
    workbench.serve(log=tmp_path / "traffic.jsonl")
    for text in ("One", "Two", "Three"):
        client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": text}], max_tokens=40, temperature=1
        )
    eventually(lambda: (tmp_path / "traffic.jsonl").read_text().count("\n") == 3)
    result = workbench.evaluate(tmp_path / "traffic.jsonl", models=[twin, "other"], reference=model)
    assert result.summary.agreement.tolist() == [1, 0]
    assert result.summary.kl[0] == pytest.approx(0, abs=1e-6)
    assert result.summary.kl[1] > 0.1
    assert result.frame.parts_at.notna().tolist() == [False] * 3 + [True] * 3


def test_the_panel_lists_differences_and_opens_a_row(model, panels, monkeypatch):
    monkeypatch.setattr("workbench.evaluation.result.in_notebook", lambda: True)
    result = evaluate()
    result._ipython_display_()
    panels.append(panel := result._panel)
    state = command(panel, "list", variant=1, other=0, cell=None)
    assert state["matrix"]["counts"] == [[10, 0], [10, 0]]
    assert state["numRows"] == 10
    assert command(panel, "page", by=1)["first"] == 8
    command(panel, "open", row=1, variant=1)
    state = eventually(
        lambda: (own := command(panel, "nothing"))["opened"].get("isExact") and not own["busy"] and own
    )
    assert "user\n1 no <yes>" in state["opened"]["prompt"]
    assert state["page:0"][0]["others"]


def test_other_engines_refuse_to_look_inside_by_name(model, tmp_path, panels):
    steering = workbench.Steering([1, 2], at="resid_post.0")
    for name, call in {
        "steer": lambda: model.ask("Hi", steer=steering),
        "capture": lambda: model.ask("Hi", capture="resid_post.0"),
        "activations": lambda: model.activations("Hi", at="resid_post.0"),
        "with_adapter": lambda: model.with_adapter(tmp_path),
        "lens": lambda: workbench.inspect("Hi", lens=True),
    }.items():
        with pytest.raises(WorkbenchError, match=f"{name}.*transformers"):
            call()


@pytest.mark.parametrize("metric", [None, lambda answer, gold: answer == gold])
@pytest.mark.parametrize("tags", ['["a"]', "['a']"])
def test_labels_that_a_csv_file_holds_as_text_are_read_in_the_schemas_types(model, metric, tags):
    fields = {"tags": {"type": "array", "items": {"type": "string"}}, "share": {"type": "number"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    row = {
        "said": '{"tags": ["a"], "share": 0.5}',
        "tags": tags,
        "share": "0.50",
        "whole": f'{{"tags": {tags}, "share": 0.5}}',
    }
    for gold in (["tags", "share"], "whole"):
        assert evaluate([row], "<{said}>", gold=gold, schema=schema, metric=metric).best.score == 1
