"""mlx-lm's models under our scheduler."""

import subprocess
import sys

import pytest

import workbench
from tests.support import servers, tiny
from tests.support.library import Library, check_every_schedule, check_joining_and_leaving, prompt_of, run
from workbench.planning.sources.source import Source
from workbench.types.plan import Plan

# RoPE is not at mlx-lm's defaults. It rounds the root of Gemma's width to bfloat16, so that is a square.
ROPE = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 50.0}
SIZES = {
    "llama": {"rope_parameters": ROPE},
    "gemma3": {
        "hidden_size": 36,
        "sliding_window_pattern": 2,
        "rope_parameters": {"full_attention": ROPE, "sliding_attention": LOCAL_ROPE},
    },
}
WIDE = {"hidden_size": 192, "initializer_range": 0.03}  # quantizing needs multiples of 32


@pytest.fixture(autouse=True)
def installed():
    servers.need("mlx")


@pytest.fixture(scope="module", params=["llama", "qwen3", "gemma3", "mamba"])
def family(request, tmp_path_factory):
    folder = tiny.save(request.param, tmp_path_factory.mktemp(request.param), sizes=SIZES.get(request.param))
    return folder, Library(folder, "eager"), request.param in ("llama", "qwen3")


def test_every_schedule_equals_generate(family, launch):
    folder, library, shares_prefixes = family
    model = launch(folder, engine="mlx", kv_tokens=272, max_step_tokens=64)
    info = model._deployment.info
    assert (info.engine, info.cache, info.dtype) == ("mlx", "slots", "float32"), info.notes
    check_every_schedule(model, library, 24, shares_prefixes)


def test_requests_join_and_leave_in_mid_decode(family, launch):
    check_joining_and_leaving(launch(family[0], engine="mlx", kv_tokens=320, max_step_tokens=48), family[1])


def test_a_prefix_is_copied_out_of_a_running_batch(launch, tiny_folder):
    prompts = [[7], [8, 9], *(prompt_of(160, 0) + prompt_of(seed, seed) for seed in range(1, 7))]
    replies = run(launch(tiny_folder, engine="mlx", max_batch=4), Library(tiny_folder), prompts, 12)
    assert [reply.usage.cached_tokens for reply in replies] == [0] * 3 + [160] * 5


def test_a_model_that_cannot_be_batched_runs_alone(launch, tiny_folder, monkeypatch):
    monkeypatch.delattr("mlx_lm.models.cache.KVCache.merge")
    model = launch(tiny_folder, engine="mlx")
    assert "cannot be batched" in model._deployment.info.notes[-1]
    run(model, Library(tiny_folder), [prompt_of(9, 0), prompt_of(20, 1)], 8)


@pytest.mark.parametrize(("quantize", "tolerance", "bits"), [("8bit", 0.02, 9), ("4bit", 0.3, 5)])
def test_quantizing_at_load(launch, tmp_path, quantize, tolerance, bits):
    folder = tiny.save("llama", tmp_path, sizes=WIDE)
    whole, small = (launch(folder, engine="mlx", name=str(q), quantize=q) for q in (None, quantize))
    share = small._deployment.info.weights_bytes / whole._deployment.info.weights_bytes
    assert share == pytest.approx(bits / 32, rel=0.05)
    run(small, Library(folder, tolerance=tolerance), [prompt_of(20, 0), prompt_of(9, 1)], 4)


def test_a_checkpoint_quantized_by_mlx_lm_picks_mlx(launch, tmp_path):
    folder, converted = tiny.save("llama", tmp_path / "whole", sizes=WIDE), tmp_path / "small"
    command = ["-m", "mlx_lm", "convert", "--hf-path", folder, "--mlx-path", converted, "-q", "--q-bits", "8"]
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    model = launch(converted)
    assert (model._deployment.info.engine, model._deployment.info.quantization) == ("mlx", "MLX 8bit")
    run(model, Library(folder, tolerance=0.05), [prompt_of(20, 0)], 4)
    for options, message in (
        ({"engine": "transformers"}, "Use --engine mlx"),
        ({"quantize": "4bit"}, "already"),
    ):
        with pytest.raises(workbench.WorkbenchError, match=message):
            launch(converted, **options)


def test_an_architecture_that_it_lacks_is_named(launch, tmp_path):
    with pytest.raises(workbench.WorkbenchError, match=r"bloom.* --engine transformers"):
        launch(tiny.save("bloom-alibi", tmp_path), engine="mlx")


def test_a_window_that_mlx_lm_leaves_out_bounds_the_context(launch, tmp_path):
    folder = tiny.save("mistral-window", tmp_path, sizes={"sliding_window": 48})
    model = launch(folder, engine="mlx")
    assert (model._deployment.info.context, "sliding window" in model._deployment.info.notes[-1]) == (
        48,
        True,
    )
    run(model, Library(folder), [prompt_of(40, 0)], 8)
    with pytest.raises(workbench.WorkbenchError, match="Lower --context"):
        launch(folder, engine="mlx", context=64)


def test_another_host_of_a_pipeline_must_have_the_same_files(folder):
    from workbench.entrypoints import mlx_rank

    checkpoint = Source(str(folder)).files().portable_checkpoint
    plan = Plan(checkpoint=checkpoint, engine="mlx")
    assert mlx_rank._with_own_files(plan).checkpoint.path == str(folder)
    tiny.save("llama", folder, seed=1)
    with pytest.raises(workbench.WorkbenchError, match="holds another model"):
        mlx_rank._with_own_files(plan)
