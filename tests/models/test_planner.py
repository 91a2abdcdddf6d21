"""Plans against what transformers really loads and finds."""

import sys

import pytest

import workbench
from tests.support import tiny
from tests.support.checkpoints import metadata_of
from workbench.engines.specs.built_in import TRANSFORMERS
from workbench.planning.machine import hardware, nvidia


def test_experts_that_would_stay_unquantized_are_refused(launch, tmp_path):
    with pytest.raises(workbench.WorkbenchError, match="would leave this model's experts"):
        launch(tiny.save("qwen3-moe", tmp_path), quantize="4bit")


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "deepseek-latent"])
def test_the_planned_cache_is_the_allocated_one(family, launch, tmp_path):
    deployment = launch(tiny.save(family, tmp_path))._deployment
    assert deployment.plan.kv_bytes == deployment.info.kv_bytes
    assert metadata_of(tmp_path).stored_dtype == "bfloat16"


def test_the_probe_finds_what_torch_finds():
    import torch

    found = hardware.probe(TRANSFORMERS, sys.executable, nvidia.cards()).devices
    assert len(found) == torch.cuda.device_count() + torch.backends.mps.is_available()
