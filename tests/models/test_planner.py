"""Plans against what transformers really loads and finds."""

import sys
from collections import Counter

import pytest
import torch
import transformers

import workbench
from tests.support import servers, tiny
from tests.support.checkpoints import metadata_of
from workbench.engines.runners.transformers.forward import cache_name
from workbench.engines.specs.built_in import TRANSFORMERS
from workbench.planning.machine import hardware, nvidia


def test_experts_that_would_stay_unquantized_are_refused(launch, tmp_path):
    with pytest.raises(workbench.WorkbenchError, match="would leave this model's experts"):
        launch(tiny.save("qwen3-moe", tmp_path), quantize="4bit")


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "deepseek-latent", "gemma3", "gemma4"])
def test_the_planned_cache_is_the_allocated_one(family, launch, tmp_path):
    deployment = launch(tiny.save(family, tmp_path))._deployment
    assert deployment.plan.kv_bytes == deployment.info.kv_bytes
    assert metadata_of(tmp_path).stored_dtype == "bfloat16"


@pytest.mark.parametrize("family", ["qwen3-next-hybrid", "lfm2-hybrid", "mamba", *tiny.MAMBA_HYBRIDS])
def test_the_planned_state_and_cache_are_the_librarys(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(family, tmp_path), dtype=torch.float32
    )
    cache = getattr(model(torch.ones(1, 10, dtype=torch.long), use_cache=True), cache_name(model))
    sizes = Counter()
    for layer in cache.layers:
        for name, held in vars(layer).items():
            tensors = held.values() if isinstance(held, dict) else [held]
            sizes[name in ("keys", "values")] += sum(
                t.nbytes for t in tensors if isinstance(t, torch.Tensor) and t.ndim > 1
            )
    metadata = metadata_of(tmp_path)
    assert (metadata.kv_values_per_token * 4 * 10, metadata.state_bytes) == (sizes[True], sizes[False])


def test_a_quantized_models_parameters_are_counted_unpacked(tmp_path):
    servers.need("bitsandbytes")
    plain, settings = (
        tiny.save("llama", tmp_path / "plain"),
        transformers.BitsAndBytesConfig(load_in_4bit=True),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings)
    model.save_pretrained(tmp_path / "packed")
    assert metadata_of(tmp_path / "packed").num_parameters == metadata_of(plain).num_parameters


def test_the_probe_finds_what_torch_finds():
    found = hardware.probe(TRANSFORMERS, sys.executable, nvidia.cards()).devices
    assert len(found) == torch.cuda.device_count() + torch.backends.mps.is_available()
