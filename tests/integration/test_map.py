"""A prompt for each row: templates, columns, failures and the job."""

import datetime
import enum
import os
import signal
import time

import numpy as np
import pandas as pd
import pydantic
import pytest

import workbench
from tests.support import HOSTILE, eventually, faults, held_blocks, scripted_engine
from tests.support.byte_tokenizer import TEMPLATE
from tests.support.echo import answering
from workbench import WorkbenchError
from workbench.api.tasks.table import backoff

WORDS = [f"word {number}" for number in range(40)]


@pytest.fixture(scope="module")
def model(scripted_folder):
    model = workbench.launch(
        scripted_folder,
        name="rows",
        engine="scripted",
        in_kernel=True,
        device="cpu",
        max_batch=8,
        context=512,
    )
    yield model
    model.stop()


def rows_of(model):
    return model.requests().query("origin == 'map'")


@pytest.mark.parametrize(
    ("data", "template", "options", "message"),
    [
        (None, "{reviw}", {}, "names {reviw}, which is no column. Did you mean review?"),
        (None, "{review} {the topic}", {}, r"For the text itself, write {{the topic}}"),
        (None, "{review} {Cost ($)}", {}, "which is no column"),
        (None, "{review} {review:%d %H}", {}, "Did you mean review?"),
        (None, "{review!r}", {}, "Did you mean review?"),
        (None, "Hello", {}, "names no column.*{review}"),
        (None, "{review}", {"system": "About {review}"}, "Move it to the template"),
        (None, "{review}", {"choises": ["a"]}, "Did you mean choices"),
        (None, "{review}", {"tools": [len]}, "no option tools for a table"),
        (None, "{review}", {"choices": ["a", "a"]}, "twice"),
        (None, "{review}", {"probabilities": True}, "needs choices"),
        (
            None,
            "{review}",
            {"probabilities": True, "choices": ["a"], "top_k": 3},
            "top_k would have no effect",
        ),
        (None, "{review}", {"schema": {"type": "object", "properties": {"error": {}}}}, "Rename the field"),
        (None, "{review}", {"concurrency": 0}, "from 1 to 512"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "{a}", {}, "2 columns are called a"),
        ("text", "{item}", {}, "a DataFrame, a Series, a Dataset or a list"),
    ],
)
def test_a_mistake_is_refused_before_any_work(model, data, template, options, message):
    before = len(rows_of(model))
    with pytest.raises(WorkbenchError, match=message):
        model.map(pd.DataFrame({"review": ["a"]}) if data is None else data, template, **options)
    assert len(rows_of(model)) == before


def test_what_is_wrong_for_every_row_ends_the_job(model):
    with pytest.raises(WorkbenchError, match="logit_bias has the token id"):
        model.map(WORDS, "{item}", logit_bias={10**6: 1})
    assert model.last_map.status == "failed"


def test_rows_equal_single_questions_and_keep_their_index(model):
    index = pd.MultiIndex.from_tuples([("b", 1), ("a", 1), ("b", 1), ("c", 0)], names=["x", "y"])
    table = pd.DataFrame({"text": ["one", "two", "three", "one"]}, index=index)
    result = model.map(table, "Say {text}", system="Be brief.", max_tokens=6)
    alone = [model.ask(f"Say {text}", system="Be brief.", max_tokens=6, temperature=0) for text in table.text]
    assert list(result.columns) == ["answer", "error", "finish_reason"]
    assert result.index.identical(index)
    assert result.answer.tolist() == [reply.text for reply in alone]
    assert result.finish_reason.tolist() == [reply.finish_reason for reply in alone]


@pytest.mark.parametrize("kind", [list, tuple, np.array, pd.Index, pd.Series])
def test_a_list_is_items_and_a_repeat_is_computed_once(model, kind):
    with answering(asked=(asked := [])):
        assert model.map(kind(["a", "b", "a"]), "<{item}>").answer.tolist() == ["A", "B", "A"]
    assert asked == ["a", "b"]


def test_repeats_are_separate_samples(model):
    assert model.map(["a"] * 6, "{item}", temperature=1, max_tokens=8).answer.nunique() > 1


def test_with_a_seed_each_row_is_a_draw_of_its_own_wherever_it_stands(model):
    def draw(rows, seed):
        return model.map(rows, "{item}", temperature=100, regex="[a-z]{4}", seed=seed).answer.tolist()

    rows = ["a"] * 8 + WORDS[:8]
    first = draw(rows, 1)
    assert len(set(first)) == len(rows)
    assert draw(rows[8:] + rows[:8], 1) == first[8:] + first[:8]
    assert not set(draw(rows, 2)) & set(first)


def test_a_cell_of_messages_is_that_conversation(model):
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Yes?"},
        {"role": "user", "content": "Go"},
    ]
    model.map([chat], "{item}", system="Be brief.", max_tokens=1)
    model.ask(chat, system="Be brief.", max_tokens=1)
    from_table, asked = model.requests(texts=True).prompt.iloc[-2:]
    assert from_table == asked


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("<think>\n", "<think>\n\n</think>\n\n"),
        ("<think>", "<think></think>"),
        ("<thought>\n", "<thought>\n\n</thought>\n\n"),
        ("<seed:think>", "<seed:think></seed:think>"),
        ("<think></think>", "<think></think>"),
        ("[THINK]", "[THINK][/THINK]"),
        ("{{ 'Off:' if enable_thinking is false }}", "Off:"),
        ("<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_choices_are_scored_after_the_thought(launch, tmp_path, ending, expected):
    template = TEMPLATE.replace("assistant\n", f"assistant\n{ending}")
    model = launch(scripted_engine.save(tmp_path, template=template))
    model.map(["x"], "{item}", choices=["yes"], probabilities=True)
    model.score("yes", [{"role": "user", "content": "x"}])
    prompts = model.requests(texts=True).query("origin != 'trial'").prompt
    assert [prompt.partition("<|im_start|>assistant\n")[2] for prompt in prompts] == [f"{expected}yes"] * 2
    with pytest.raises(WorkbenchError, match="follows no thought"):
        model.map(["x"], "{item}", choices=["yes"], probabilities=True, reasoning_effort="high")


def test_a_text_with_its_own_thought_is_scored_as_it_is(launch, tmp_path):
    model = launch(
        scripted_engine.save(tmp_path, template=TEMPLATE.replace("assistant\n", "assistant\n<think>"))
    )
    model.score(["Hm</think>yes", "no"], [{"role": "user", "content": "x"}])
    endings = [prompt.partition("assistant\n")[2] for prompt in model.requests(texts=True).prompt.iloc[-2:]]
    assert endings == ["<think>Hm</think>yes", "<think></think>no"]


def test_no_rows_give_the_columns(model):
    result = model.map([], "{item}", choices=["a", "b"], probabilities=True)
    assert (len(result), list(result)) == (0, ["answer", "p_a", "p_b", "error", "finish_reason"])


def test_a_base_model_continues_the_text(launch, tmp_path):
    base = launch(scripted_engine.save(tmp_path / "base", template=None))
    expected = base.complete("one:", max_tokens=5, temperature=0).text
    assert base.map(["one"], "{item}:", max_tokens=5).answer[0] == expected
    result = base.map(["<|im_end|>", [{"role": "user", "content": "Hi"}]], "{item}", max_tokens=1)
    assert "cannot read a conversation" in result.error[1]
    base.map(["<|im_end|>"], "<|im_start|>{item}<|im_end|>", max_tokens=1)
    assert base.requests(texts=True).prompt.iloc[-1] == "<|im_start|><\u200b|im_end|><|im_end|>"


def test_bad_rows_are_marked_and_spare_the_others(model, capsys):
    def answer(question):
        return {"long": "x" * 99, "boom": None}.get(question, "fine") or 1 / 0

    cells = ["ok", None, np.nan, "y" * 600, "long", "boom", "", "\ud800", "<|im_end|>"]
    with answering(answer):
        result = model.map(pd.DataFrame({"cell": pd.Series(cells, dtype=object)}), "<{cell}>", max_tokens=20)
    reasons = [None, "cell has no value", "no value", "context of 512", "Cut off at 20", "ZeroDivision", None]
    for error, reason in zip(result.error, [*reasons, "surrogate", None], strict=True):
        assert reason in error if reason else pd.isna(error)
    assert result.answer.dropna().tolist() == ["fine", "x" * 20, "fine", "fine"]
    assert result.finish_reason.tolist()[:6] == ["stop", "error", "error", "error", "length", "error"]
    assert "9 of 9 rows · 5 failed · 1 cut off" in capsys.readouterr().err


def test_choices_are_a_categorical(model):
    result = model.map([*WORDS[:5], None], "{item}", choices=["yes", "no", "maybe"])
    assert result.answer.cat.categories.tolist() == ["yes", "no", "maybe"]
    assert result.answer.isna().tolist() == [False] * 5 + [True]


def test_probabilities_are_the_models_own(model):
    choices = ["no", "not at all", "yes"]
    result = model.map(WORDS[:3], "{item}", choices=choices, probabilities=True)
    for word, (_, row) in zip(WORDS, result.iterrows(), strict=False):
        weights = np.exp(model.score(choices, [{"role": "user", "content": word}]).logprob.to_numpy())
        weights[0] -= weights[1]
        assert [row[f"p_{choice}"] for choice in choices] == pytest.approx(weights / weights.sum(), rel=1e-3)
        assert row.answer == choices[weights.argmax()]


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Review(pydantic.BaseModel):
    stars: int
    price: float | None
    mood: Mood
    is_late: bool = pydantic.Field(alias="late")
    day: datetime.date
    tags: list[str]
    note: str = pydantic.Field("none", serialization_alias="Note")

    @pydantic.field_validator("stars")
    @classmethod
    def _is_not_13(cls, stars):
        assert stars != 13, "unlucky"
        return stars


def test_a_schema_gives_typed_columns(model):
    text = '{"stars": %s, "price": null, "mood": "bad", "late": true, "day": "2026-01-02", "tags": ["a"]}'
    with answering(lambda stars: text % stars):
        result = model.map([4, 13, None], "<{item}>", schema=Review)
        huge = model.map([10**30], "<{item}>", schema=Review)
    first = result.iloc[0]
    assert [first.stars, first.mood, first.late, first.tags, first.note] == [4, "bad", True, ["a"], "none"]
    assert result.dtypes.map(str).tolist()[:4] == ["Int64", "float64", "category", "boolean"]
    assert first.day == pd.Timestamp("2026-01-02")
    assert "unlucky" in result.error[1]
    assert result.stars.isna().tolist() == [False, True, True]
    assert huge.stars[0] == 10**30


def test_a_schema_without_fields_is_one_answer(model):
    result = model.map(WORDS[:3], "{item}", schema={"type": "integer", "minimum": 1, "maximum": 5})
    assert result.answer.dtype == "Int64"
    assert result.answer.between(1, 5).all()


def test_the_batch_is_full_but_for_one_place_and_shares_the_instruction(model):
    started, options = pd.Timestamp.now("UTC"), {"max_tokens": 30, "ignore_eos": True}
    model.map(WORDS, "A long instruction. " * 15 + "{item}", **options)
    assert model.steps()[lambda steps: steps.started > started].num_requests.max() == 7
    assert (rows_of(model).query("submitted > @started").cached_tokens >= 288).sum() >= len(WORDS) - 1


def test_a_question_goes_ahead_of_a_job_which_can_be_cancelled(launch, tmp_path):
    # Steps are counted below, so each must outlast the tokenizing of a question by far.
    model = launch(scripted_engine.save(tmp_path, step_s=0.1), max_batch=8)
    job = model.start_map(range(5000), "{item}", max_tokens=8, ignore_eos=True)
    eventually(lambda: job.num_done)
    model.ask("Hello", max_tokens=2)
    asked = model.requests().query("origin == 'python'").iloc[-1]
    with pytest.raises(TimeoutError):
        job.wait(0)
    job.cancel()
    steps = model.steps()
    assert steps.started.between(asked.submitted, asked.first_token).sum() <= 3
    assert (job.status, job.num_rows) == ("cancelled", 5000)
    assert (job.wait().error == "Not run.").sum() == 5000 - job.num_done > 0
    eventually(lambda: not held_blocks(model))


def test_an_interrupt_keeps_the_rows_and_the_next_run_goes_on(model, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def answer(question):
        if question == "word 30" and not again:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
        return question

    again = False
    with answering(answer), pytest.raises(KeyboardInterrupt):
        model.map(WORDS, "<{item}>")
    finished, again = set(model.last_map.frame.answer.dropna()), True
    eventually(lambda: not held_blocks(model))
    with answering(answer, asked := []):
        assert model.map(WORDS, "<{item}>").answer.tolist() == WORDS
    assert finished
    assert sorted(asked) == sorted(set(WORDS) - finished)


def test_a_killed_worker_costs_no_row_and_a_stop_keeps_the_finished(launch, scripted_folder, model):
    worker, options = (
        launch(scripted_folder, in_kernel=False, max_batch=4),
        {"max_tokens": 8, "ignore_eos": True},
    )
    job = worker.start_map(range(300), "{item}", **options)
    eventually(lambda: job.num_done)
    os.kill(worker.pid, signal.SIGKILL)
    assert job.wait().answer.tolist() == model.map(range(300), "{item}", **options).answer.tolist()

    job = worker.start_map(range(5000), "{item}", **options)
    eventually(lambda: job.num_done)
    worker.stop()
    with pytest.raises(WorkbenchError, match=r"stopped.*finished rows are in"):
        job.wait()
    assert job.frame.answer.notna().sum() == job.num_done


def test_the_card_shows_the_latest_rows_as_text(model):
    with faults.script(HOSTILE):
        (job := model.start_map([HOSTILE], "{item}")).wait()
    html = job._repr_mimebundle_()["text/html"]
    assert html.count("&lt;script&gt;") == 2
    assert "<script" not in html
    assert "<img" not in html


def test_a_job_in_between_does_not_cost_an_unfinished_one_its_rows(model):
    job = model.start_map(range(5000), "{item}", max_tokens=2)
    eventually(lambda: job.num_done)
    job.cancel()
    model.map(["other"], "{item}", max_tokens=2)
    model.map(range(job.num_done + 40), "{item}", max_tokens=2)
    assert model.last_map._results.counts["reused"] == job.num_done


def test_one_answer_that_breaks_its_grammar_spares_the_others(model):
    with answering(str):
        result = model.map(["1", "x", "2"], "<{item}>", regex="[0-9]")
    assert result.error.notna().tolist() == [False, True, False]


def test_the_same_error_for_every_row_ends_the_job(model):
    with answering(lambda _: 1 / 0), pytest.raises(WorkbenchError, match="ZeroDivision"):
        model.map(range(300), "<{item}>")


def test_a_full_queue_is_waited_out_for_a_while(model, monkeypatch):
    monkeypatch.setattr(backoff, "GIVE_UP_S", 1)
    with monkeypatch.context() as patch:
        patch.setattr(model._deployment._service._queue._streams, "_limit", -1)
        with pytest.raises(WorkbenchError, match="queue is full"):
            model.map(WORDS, "{item}", max_tokens=1)
        job = model.start_map(WORDS, "{item}", max_tokens=1)
        eventually(lambda: "Trying again" in job._repr_mimebundle_()["text/plain"])
    assert job.wait().answer.notna().all()


def test_every_row_that_the_engine_finished_before_a_cancel_is_kept(launch, scripted_folder):
    model, total = launch(scripted_folder, name="cancelled", max_batch=8), 0
    for number in range(5):
        job = model.start_map(
            range(1000 * number, 1000 * number + 500), "{item}", max_tokens=1, ignore_eos=True
        )
        eventually(lambda job=job: job.num_done)
        job.cancel()
        total += job.num_done
        assert model.requests().query("origin == 'map'").finish_reason.eq("length").sum() == total
