"""Captures, steerings and the lens, against plain hooks on the library's model."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import workbench
from tests.support import ROOT, SMOL, arriving_together, command, eventually, held_blocks, library, tiny
from workbench import Steering, WorkbenchError
from workbench.api.inputs.requests import prepare_completion
from workbench.api.stream import Stream
from workbench.api.tasks.table import checkpoint_1
from workbench.engines import internals
from workbench.engines.batching import capture_cache

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
KINDS = ("resid_pre", "attn_out", "mlp_out", "resid_post")
PROMPT = library.prompt_of(70, 0)


def module_at(model, point):
    kind, index = point.split(".")
    decoder = model.base_model
    layer = (decoder.h if hasattr(decoder, "h") else decoder.layers)[int(index)]
    names = {
        "attn_out": ("self_attn", "attn", "self_attention", "linear_attn", "conv"),
        "mlp_out": ("mlp", "feed_forward"),
    }
    return next((getattr(layer, name) for name in names.get(kind, ()) if hasattr(layer, name)), layer)


@torch.no_grad()
def hooked(model, token_ids, points=(), additions=()):
    """Run once. Each addition is a point, a vector and the first position that gets it."""
    seen = {}

    def visit(point, states):
        states = states.clone()
        for at, vector, start in additions:
            if at == point:
                states[0, start:] += torch.tensor(vector)
        seen[point] = states[0].numpy().copy()
        return states

    with ExitStack() as hooks:
        for point in {*points, *(at for at, *_ in additions)}:

            def before(_module, args, point=point):
                return visit(point, args[0]), *args[1:]

            def after(_module, _args, out, point=point):
                return visit(point, out) if torch.is_tensor(out) else (visit(point, out[0]), *out[1:])

            module = module_at(model, point)
            hooks.enter_context(
                module.register_forward_pre_hook(before)
                if point.startswith("resid_pre")
                else module.register_forward_hook(after)
            )
        return seen, model(torch.tensor([token_ids])).logits[0]


def assert_close(ours, theirs):
    assert ours.shape == tuple(theirs.shape)
    assert np.abs(ours - np.asarray(theirs)).max() <= 1e-4 * np.abs(np.asarray(theirs)).max()


def check(reply, model, prompt, additions=()):
    seen, logits = hooked(model, prompt + reply.token_ids, reply.captured, additions)
    for point, values in reply.captured.items():
        assert_close(values, seen[point])
    rows = logits[len(prompt) - 1 : -1]
    expected = rows.log_softmax(-1)[range(len(rows)), reply.token_ids]
    assert (torch.tensor(reply.tokens.logprob.tolist()) - expected).abs().max() <= 1e-4 * rows.abs().max()


def vector_of(size, seed):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def together(model, jobs):
    with arriving_together(model, len(jobs)):
        streams = [
            model._deployment.submit(prepare_completion(prompt, GREEDY | options, origin="python").request)
            for prompt, options in jobs
        ]
    return [Stream(stream).reply for stream in streams]


def check_each_kind(model, yardstick, prompt, layer=1):
    """One step holds a plain request, and one that is steered at each kind of point."""
    size, points = yardstick.config.hidden_size, [f"{kind}.{at}" for kind in KINDS for at in (0, layer)]
    alone = model.complete(prompt, max_tokens=4, **GREEDY)
    steered = [
        (f"{kind}.{layer}", vector_of(size, at), len(prompt) * (at % 2)) for at, kind in enumerate(KINDS)
    ]
    steerings = [Steering(vector, at=at, tokens="reply" if start else "all") for at, vector, start in steered]
    jobs = [(prompt, {"max_tokens": 4, "capture": points, "steer": own}) for own in (None, *steerings)]
    plain, *others = together(model, jobs)
    assert model.steps().num_requests.max() == 5
    assert plain.token_ids == alone.token_ids
    check(plain, yardstick, prompt)
    for reply, addition in zip(others, steered, strict=True):
        check(reply, yardstick, prompt, [addition])
        assert reply.tokens.logprob.tolist() != plain.tokens.logprob.tolist()


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "qwen3", "gemma3", "gemma2-softcap", "qwen3-moe", "phi3", "gpt2", "deepseek-latent"),
        *("qwen3.5-hybrid", "lfm2-hybrid"),
    ],
)
def test_captures_and_steerings_equal_those_of_hooks(launch, tmp_path, family):
    folder = tiny.save(family, tmp_path / family)
    check_each_kind(launch(folder), library.Library(folder, "eager").model, PROMPT)


@pytest.mark.parametrize("way", ["plain path", "worker", "object"])
def test_they_are_equal_wherever_the_model_runs(launch, tiny_folder, monkeypatch, way):
    if way == "plain path":
        monkeypatch.setenv("WORKBENCH_TUNING", "off")
    model = (
        launch(library.Library(tiny_folder).model, tokenizer=tiny.byte_tokenizer())
        if way == "object"
        else launch(tiny_folder, in_kernel=way != "worker")
    )
    check_each_kind(model, library.Library(tiny_folder).model, PROMPT)


@pytest.mark.parametrize("source", [SMOL, "openai-community/gpt2"])
def test_they_are_equal_on_real_models(launch, source):
    model = launch(source, name="real", context=512)
    check_each_kind(
        model, library.Library(source).model, model.tokenize("The tide comes in twice a day, and"), 7
    )


def test_they_are_equal_on_the_native_cache(launch, tmp_path):
    folder, vector = tiny.save("bloom-alibi", tmp_path / "bloom"), vector_of(48, 0)
    model, yardstick = launch(folder), library.Library(folder).model
    steering = Steering(vector, at="resid_post.0")
    check(
        model.complete(PROMPT, max_tokens=4, steer=steering, capture="resid_post.1", **GREEDY),
        yardstick,
        PROMPT,
        [("resid_post.0", vector, 0)],
    )
    check(model.complete(PROMPT, max_tokens=4, **GREEDY), yardstick, PROMPT)


def test_a_capture_is_whole_under_chunking_preemption_and_a_warm_cache(launch, tiny_folder):
    model, yardstick = (
        launch(tiny_folder, kv_tokens=272, context=272, max_step_tokens=64),
        library.Library(tiny_folder).model,
    )
    prompts, vector = [library.prompt_of(length, length) for length in (5, 40, 170)], vector_of(48, 1)
    model.complete(prompts[2], max_tokens=1)
    options = {"max_tokens": 40, "capture": ["resid_post.1", "attn_out.0"]}
    steering = Steering(vector, at="resid_post.0", tokens="reply")
    replies = together(model, [(prompt, options | {"steer": steering}) for prompt in prompts])
    assert model.requests().num_preemptions.sum() > 0
    for prompt, reply in zip(prompts, replies, strict=True):
        check(reply, yardstick, prompt, [("resid_post.0", vector, len(prompt))])
    assert held_blocks(model) == []


def test_a_capture_skips_the_blocks_that_were_captured_alike(launch, tiny_folder, monkeypatch):
    model, yardstick = launch(tiny_folder, max_step_tokens=40), library.Library(tiny_folder).model
    vector, both = vector_of(48, 3), ["resid_post.1", "mlp_out.0"]

    def cached(prompt, points, additions=(), **options):
        reply = model.complete(prompt, max_tokens=3, capture=points, **GREEDY, **options)
        check(reply, yardstick, prompt, additions)
        return reply.usage.cached_tokens

    assert cached(PROMPT, both) == 0
    assert cached(PROMPT, both) >= 32  # a block that two steps shared is captured again
    assert cached(PROMPT, both) == cached(PROMPT, both[0]) == 64
    assert cached(PROMPT[:64], both) == 48
    assert cached([*PROMPT[:20], *library.prompt_of(30, 9)], both) == 16
    assert cached(PROMPT, [*both, "attn_out.1"]) == 0
    for _ in range(2):
        cached(PROMPT, both, [("resid_pre.0", vector, 0)], steer=Steering(vector, at="resid_pre.0"))
    monkeypatch.setattr(capture_cache, "_MAX_BYTES", 4 * 48 * 16)
    cached(library.prompt_of(40, 5), both)
    assert cached(PROMPT, both) == 0


def test_a_capture_follows_an_objects_weights(launch, tiny_folder):
    yardstick = library.Library(tiny_folder).model
    model = launch(yardstick, tokenizer=tiny.byte_tokenizer())
    for _ in range(2):
        first, second = (model.complete(PROMPT, max_tokens=2, capture="resid_post.1", **GREEDY) for _ in "ab")
        assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 64)
        check(first, yardstick, PROMPT)
        check(second, yardstick, PROMPT)
        yardstick.model.layers[0].mlp.up_proj.weight.data.mul_(2)


@pytest.mark.parametrize("family", ["llama", "lfm2-hybrid"])
def test_a_steered_block_serves_only_the_same_steering(launch, tmp_path, family):
    folder, vector = tiny.save(family, tmp_path / family), vector_of(48, 2)
    model, yardstick = launch(folder), library.Library(folder).model
    whole, late = (Steering(vector, at="resid_pre.0", tokens=tokens) for tokens in ("all", "reply"))

    def run(prompt, steering, *additions):
        reply = model.complete(prompt, max_tokens=40, steer=steering, **GREEDY)
        check(reply, yardstick, prompt, [("resid_pre.0", *own) for own in additions])
        return reply

    assert run(PROMPT, whole, (vector, 0)).usage.cached_tokens == 0
    assert run(PROMPT, 2 * whole, (2 * vector, 0)).usage.cached_tokens == 0
    assert (first := run(PROMPT, late, (vector, 70))).usage.cached_tokens == 0
    assert run(PROMPT + first.token_ids, None).usage.cached_tokens <= 70
    if family == "llama":
        assert run(PROMPT, -late, (-vector, 70)).usage.cached_tokens >= 64
        assert run(PROMPT, whole, (vector, 0)).usage.cached_tokens >= 64


@pytest.mark.parametrize("family", ["llama", "mistral-window", "gemma2-softcap", "gpt2"])
def test_attention_weights_equal_the_librarys(launch, tmp_path, family):
    folder = tiny.save(family, tmp_path / family)
    reply = launch(folder, max_step_tokens=48).complete(PROMPT, max_tokens=3, capture="pattern.1", **GREEDY)
    with torch.no_grad():
        output = library.Library(folder, "eager").model(
            torch.tensor([PROMPT + reply.token_ids]), output_attentions=True
        )
    assert_close(reply.captured["pattern.1"], output.attentions[1][0])


def test_activations_and_directions(launch, tiny_folder):
    model, yardstick, texts = (
        launch(tiny_folder),
        library.Library(tiny_folder).model,
        ["Calm", "Quiet " * 9, "Loud"],
    )
    rows = [hooked(yardstick, model.tokenize(text), ["mlp_out.1"])[0]["mlp_out.1"] for text in texts]
    for ours, theirs in zip(model.activations(texts, at="mlp_out.1", tokens="all"), rows, strict=True):
        assert_close(ours, theirs)
    assert_close(
        model.activations(texts, at="mlp_out.1", tokens="mean"), np.array([own.mean(0) for own in rows])
    )
    assert_close(model.activations(texts, at="mlp_out.1"), np.array([own[-1] for own in rows]))
    calm = model.direction(texts[:2], texts[2:], at="mlp_out.1")
    assert_close(
        (sum([calm, torch.tensor(2.0) * calm]) - calm).vector, rows[0][-1] + rows[1][-1] - 2 * rows[2][-1]
    )
    chat = [{"role": "user", "content": "Hi"}]
    assert len(model.activations([chat], at="mlp_out.1", tokens="all")[0]) == len(model.tokenize(chat))


def test_every_way_to_ask_is_steered_and_no_stale_row_is_reused(launch, tiny_folder, tmp_path):
    model, steering = launch(tiny_folder), 3 * Steering(vector_of(48, 3), at="resid_post.0")
    options = {"max_tokens": 6, "temperature": 0}
    plain, steered = (model.ask("Hi", steer=own, **options).text for own in (None, steering))
    assert plain != steered == model.batch(["Hi"], steer=steering, **options)[0].text
    for own, text in ((None, plain), (steering, steered), (0 * steering, plain), (steering, steered)):
        assert (
            model.map(["Hi"], "{item}", steer=own, checkpoint=tmp_path / "rows.db", **options).answer[0]
            == text
        )
    compared = workbench.compare("Hi", models=[model], vary={"steer": [0 * steering, steering]}, **options)
    assert compared.text.tolist() == [plain, steered]
    assert model.score("Tide", "Hi", steer=steering).logprob[0] != model.score("Tide", "Hi").logprob[0]


def test_a_steered_job_takes_no_row_of_format_1(launch, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_1, "model_key", lambda _: "any")
    model, steering = launch(tiny_folder), Steering(vector_of(48, 4), at="resid_post.0")
    for steer in (None, steering):
        file = shutil.copy(ROOT / "tests/formats/checkpoint-1.db", tmp_path / f"{steer is None}.db")
        model.map(["a"], "<{item}>", system="Shout.", checkpoint=file, steer=steer)
        assert model.last_map._results.counts["reused"] == (steer is None)


def test_what_is_wrong_is_refused_by_name_before_any_work(launch, tiny_folder, monkeypatch):
    model, ones = launch(tiny_folder), np.ones(48)
    num_steps = len(model.steps())
    for wrong, message in [
        (lambda: model.ask("Hi", steer=Steering(ones[:40], at="resid_post.0")), "40.*48"),
        (lambda: model.ask("Hi", steer=Steering(ones, at="resid_post.2")), "resid_post.2"),
        (lambda: model.ask("Hi", steer=ones), "must be a Steering"),
        (lambda: model.ask("Hi", capture="resid_psot.0"), "Did you mean resid_post"),
        (lambda: Steering(ones * np.nan, at="resid_post.0"), "NaN"),
        (lambda: Steering(ones, at="resid_post.0") * 1e39, "infinite"),
        (lambda: Steering(ones, at="pattern.0"), "Only capture="),
        (lambda: model.direction([], ["a"], at="resid_post.0"), "positive has no example"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            wrong()
    monkeypatch.setattr(internals, "MAX_CAPTURE_BYTES", 10_000)
    with pytest.raises(WorkbenchError, match=r"capture.* [\d.]+ [kK]i?B"):
        model.complete(PROMPT, capture="resid_post.0", max_tokens=10)
    assert len(model.steps()) == num_steps


@pytest.mark.parametrize("family", ["llama", "gemma2-softcap"])
def test_the_lens_is_each_layer_through_the_last_norm_and_the_head(launch, tmp_path, panels, family):
    folder = tiny.save(family, tmp_path / family)
    model, yardstick = launch(folder), library.Library(folder, "eager").model
    panels.append(panel := workbench.inspect("Hi", model=model, lens=True, max_tokens=4, temperature=0))
    state = eventually(lambda: (own := command(panel, "nothing"))["lensGrid"] and not own["lensBusy"] and own)
    token_ids = (
        model.tokenize([{"role": "user", "content": "Hi"}])
        + model.ask("Hi", max_tokens=4, temperature=0).token_ids
    )
    seen, logits = hooked(yardstick, token_ids, ["resid_post.0"])
    with torch.no_grad():
        early = yardstick.lm_head(yardstick.model.norm(torch.tensor(seen["resid_post.0"])))
    if cap := getattr(yardstick.config, "final_logit_softcapping", None):
        early = (early / cap).tanh() * cap
    first = state["lensGrid"]["first"]
    for row, expected in zip(state["lensGrid"]["rows"], (early, logits), strict=True):
        best = expected.softmax(-1).amax(-1)[first : first + len(row)].tolist()
        assert [likeliest[0][1] for likeliest, _ in row] == pytest.approx(best, abs=2e-4)
    assert sum(state["lensAttention"]["weights"]) == pytest.approx(1, abs=0.01)
