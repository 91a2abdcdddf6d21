"""Many LoRAs on one engine, against PEFT."""

import json
import os
import shutil
import signal

import peft
import pytest
import torch

import workbench
from tests.support import SMOL, arriving_together, asked, eventually, library, tiny
from workbench import WorkbenchError
from workbench.api.stream import Stream

PROMPT = library.prompt_of(70, 0)


def save_lora(base, folder, seed, scale=1.0, **settings):
    torch.manual_seed(seed)
    yardstick = library.Library(base, "eager")
    settings = {"r": 5, "lora_alpha": 7 * scale, "target_modules": "all-linear"} | settings
    yardstick.model = peft.get_peft_model(
        yardstick.model, peft.LoraConfig(init_lora_weights=False, **settings)
    ).eval()
    yardstick.model.save_pretrained(folder)
    return yardstick


def check_a_mixed_batch(base, source, folder, scale=1.0, **settings):
    uneven = {
        "r": 17,
        "use_rslora": True,
        "target_modules": ["v_proj", "down_proj"],
        "alpha_pattern": {"v_proj": 3 * scale},
    }
    yardsticks = [
        library.Library(source, "eager"),
        save_lora(source, folder / "one", 1, scale, **settings),
        save_lora(source, folder / "two", 2, scale, **uneven | settings),
    ]
    models = [base, *(base.with_adapter(folder / name) for name in ("one", "two"))]
    for _ in range(2):  # the second time, the cache holds blocks of all three
        with arriving_together(base, 3):
            streams = [library.start(model, PROMPT, 6) for model in models]
        replies = [Stream(stream).reply for stream in streams]
        for yardstick, reply in zip(yardsticks, replies, strict=True):
            yardstick.check(PROMPT, reply)
    assert base.steps().num_requests.max() == 3
    assert len({reply.tokens.logprob[0] for reply in replies}) == 3
    return replies


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3", "gemma2-softcap", "phi3", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:The following alpha_pattern")
def test_adapters_share_a_batch_and_answer_as_under_peft(launch, tmp_path, family):
    folder = tiny.save(family, tmp_path / family)
    settings = {"target_modules": ["c_attn", "c_fc"]} if family == "gpt2" else {}
    replies = check_a_mixed_batch(launch(folder), folder, tmp_path, **settings)
    assert all(reply.usage.cached_tokens >= 64 for reply in replies)


@pytest.mark.parametrize("way", ["plain path", "object", "real"])
def test_they_do_so_wherever_the_model_runs(launch, tiny_folder, tmp_path, monkeypatch, way):
    if way == "plain path":
        monkeypatch.setenv("WORKBENCH_TUNING", "off")
    source = SMOL if way == "real" else tiny_folder
    base = (
        launch(library.Library(source).model, tokenizer=tiny.byte_tokenizer())
        if way == "object"
        else launch(source, name="base", context=512)
    )
    check_a_mixed_batch(base, source, tmp_path, 0.1 if way == "real" else 1)


def test_an_adapter_outlives_its_folder_and_its_worker(launch, tiny_folder, tmp_path):
    yardstick, base = save_lora(tiny_folder, tmp_path / "lora", 1), launch(tiny_folder, in_kernel=False)
    tuned = base.with_adapter(tmp_path / "lora")
    shutil.rmtree(tmp_path / "lora")
    os.kill(pid := base.pid, signal.SIGKILL)
    eventually(lambda: base.status == "ready" and base.pid not in (pid, None), 60)
    library.run(tuned, yardstick, [PROMPT], 4)
    base.stop()
    assert tuned.status == "stopped"
    assert tuned not in workbench.models()


def test_an_adapter_has_its_own_name_and_a_new_one_replaces_it(
    launch, tiny_folder, tmp_path, client, endpoint
):
    base, path = launch(tiny_folder), tmp_path / "lora"
    save_lora(tiny_folder, path, 1)
    old = base.with_adapter(path)
    asked = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "temperature": 0}
    served = client.chat.completions.create(model="tiny+lora", **asked).choices[0].message.content
    assert (
        served
        == old.ask("Hi", max_tokens=6, temperature=0).text
        != base.ask("Hi", max_tokens=6, temperature=0).text
    )
    assert base.requests().adapter.tail(3).tolist()[:2] == ["tiny+lora"] * 2
    assert "Adapters" in base._repr_mimebundle_()["text/plain"]
    library.run(old, library.Library(path), [PROMPT], 2)
    before = old.map(["Hi"], "{item}", max_tokens=6, checkpoint=tmp_path / "rows.db").answer[0]
    yardstick = save_lora(tiny_folder, path, 2)
    new = base.with_adapter(path)
    assert (old.status, new.name) == ("stopped", "tiny+lora")
    library.run(new, yardstick, [PROMPT], 4)
    assert new.map(["Hi"], "{item}", max_tokens=6, checkpoint=tmp_path / "rows.db").answer[0] != before
    endpoint.save(tmp_path / "serve.toml")
    new.stop()
    library.run(base, library.Library(tiny_folder), [PROMPT], 4)
    base.stop()
    workbench.serve(config=tmp_path / "serve.toml")
    library.run(workbench.get("tiny+lora"), yardstick, [PROMPT], 4)


def test_checkpoints_are_scored_in_one_job_with_the_kl_that_torch_gives(launch, tiny_folder, tmp_path):
    base, original = launch(tiny_folder), library.Library(tiny_folder).model
    yardsticks = [save_lora(tiny_folder, tmp_path / f"step-{at}", at, 0.1 * at) for at in (1, 2)]
    tuned, texts = [base.with_adapter(tmp_path / f"step-{at}") for at in (1, 2)], ["Tides", "Why is it so?"]
    result = workbench.evaluate(texts, "{item}", models=tuned, reference=base, max_tokens=40)
    for yardstick, kl in zip(yardsticks, result.summary.kl, strict=True):
        each = []
        for text in texts:
            head = base.tokenize([{"role": "user", "content": text}])
            token_ids = torch.tensor([head + base.ask(text, max_tokens=40, temperature=0).token_ids])
            with torch.no_grad():
                p, q = (
                    own(token_ids).logits[0, len(head) - 1 : -1].log_softmax(-1)
                    for own in (original, yardstick.model)
                )
            each += (p.exp() * (p - q)).sum(-1).tolist()
        assert kl == pytest.approx(sum(each) / len(each), rel=1e-3)
    assert result.frame.parts_at.notna().any()


@pytest.mark.parametrize(
    "settings",
    [{"use_dora": True}, {"modules_to_save": ["lm_head"]}],
)
def test_an_adapter_that_is_no_plain_lora_is_refused_with_its_launch(launch, tiny_folder, tmp_path, settings):
    save_lora(tiny_folder, tmp_path / "lora", 1, **settings)
    with pytest.raises(WorkbenchError, match=r"workbench.launch\(.*adapter="):
        launch(tiny_folder).with_adapter(tmp_path / "lora")


def test_an_adapter_of_another_model_is_refused_and_harms_nothing(launch, tiny_folder, tmp_path):
    save_lora(tiny.save("llama", tmp_path / "other", sizes={"intermediate_size": 32}), tmp_path / "lora", 1)
    base = launch(tiny_folder)
    with pytest.raises(WorkbenchError, match="cannot share the engine"):
        base.with_adapter(tmp_path / "lora")
    assert not [model for model in workbench.models() if "+" in model.name]
    library.run(base, library.Library(tiny_folder), [PROMPT], 4)


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json"])
def test_an_adapters_own_end_token_ends_its_replies(launch, tiny_folder, tmp_path, file):
    yardstick, base = save_lora(tiny_folder, tmp_path / "lora", 1), launch(tiny_folder)
    [end_id] = yardstick.generate(tuple(PROMPT), 1)[0]
    saved = {"eos_token_id": end_id, "eos_token": tiny.byte_tokenizer().convert_ids_to_tokens(end_id)}
    (tmp_path / "lora" / file).write_text(json.dumps(saved))
    assert base.with_adapter(tmp_path / "lora").complete(PROMPT, max_tokens=9, temperature=0).token_ids == [
        end_id
    ]


def test_a_config_beside_an_adapter_must_be_the_models(launch, tiny_folder, tmp_path):
    save_lora(tiny_folder, tmp_path / "lora", 1)
    (tmp_path / "lora" / "config.json").write_text('{"rope_theta": 500000}')
    with pytest.raises(WorkbenchError, match="rope_theta 500000"):
        launch(tiny_folder).with_adapter(tmp_path / "lora")


def test_stopping_an_adapter_cancels_its_requests(launch, tiny_folder, tmp_path):
    save_lora(tiny_folder, tmp_path / "lora", 1)
    tuned = (base := launch(tiny_folder)).with_adapter(tmp_path / "lora")
    next(iter(tuned.stream("Hi", max_tokens=8000, ignore_eos=True)))
    tuned.stop()
    assert eventually(lambda: asked(base).finish_reason.dropna().tolist()) == ["cancelled"]


def test_the_kl_follows_a_references_hook_and_ignores_where_its_rows_came_from(launch, tiny_folder, tmp_path):
    other, model, scale = (
        launch(tiny.save("llama", tmp_path / "other", seed=1)),
        library.Library(tiny_folder).model,
        [3],
    )
    live, stored = launch(model, tokenizer=tiny.byte_tokenizer()), {"checkpoint": tmp_path / "rows.db"}

    def kl(reference, **options):
        return workbench.evaluate(
            ["Hi"], "{item}", models=other, reference=reference, max_tokens=20, **options
        ).summary.kl[0]

    (files := launch(tiny_folder)).map(["Hi"], "{item}", max_tokens=20, **stored)
    assert kl(files, **stored) == pytest.approx(kl(live), rel=1e-4)
    model.model.norm.register_forward_hook(lambda _module, _args, states: scale[0] * states)
    before, scale[0] = kl(live), 5
    assert kl(live) != before
