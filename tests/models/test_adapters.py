"""LoRA adapters, and models that bring their own code."""

import pytest

import workbench
from tests.support import VLLM_PYTHON, library, servers, tiny
from tests.support.checkpoints import edit_config, edit_weights
from tests.support.library import train

PROMPT = library.prompt_of(20, 0)
OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "homemade"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture
def lora(tiny_folder, tmp_path):
    return tmp_path / "lora", train(tiny_folder, tmp_path / "lora")


def test_an_adapter_answers_as_under_peft_beside_its_base(launch, tiny_folder, lora):
    path, yardstick = lora
    base, tuned = launch(tiny_folder), launch(tiny_folder, adapter=path)
    [reply] = library.run(tuned, yardstick, [PROMPT], 12)
    assert (tuned.name, base.status) == ("tiny+lora", "ready")
    assert reply.token_ids != base.complete(PROMPT, max_tokens=12, ignore_eos=True).token_ids
    assert launch(tiny_folder, adapter=str(path)) is tuned

    edit_weights(path, lambda tensors: [t.zero_() for t in tensors.values()], "adapter_model.safetensors")
    library.run(launch(tiny_folder, adapter=path), library.Library(tiny_folder), [PROMPT], 12)


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "8bit"}])
def test_an_adapter_stays_apart_from_narrow_weights(launch, tiny_folder, lora, options):
    servers.need("bitsandbytes" if "quantize" in options else "transformers")
    path, yardstick = lora
    yardstick.tolerance = 0.3 if "quantize" in options else 0.05
    library.run(launch(tiny_folder, adapter=path, **options), yardstick, [PROMPT], 4)


def test_an_adapters_own_chat_template_is_used(launch, tiny_folder, lora):
    tiny.byte_tokenizer("{{ messages[0].content }}!").save_pretrained(lora[0])
    assert launch(tiny_folder, adapter=lora[0]).ask("Hi", max_tokens=1).usage.prompt_tokens == 3


@pytest.mark.parametrize(
    "sizes", [{"intermediate_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str
)
def test_an_adapter_of_another_model_is_refused(launch, lora, tmp_path, sizes):
    with pytest.raises(workbench.WorkbenchError, match="lora does not fit this model"):
        launch(tiny.save("llama", tmp_path / "other", sizes=sizes), adapter=lora[0])


def test_a_model_and_an_adapter_are_not_mistaken_for_each_other(launch, tiny_folder, lora):
    with pytest.raises(workbench.WorkbenchError, match=f"%llm launch {tiny_folder} --adapter {lora[0]}"):
        launch(lora[0])
    with pytest.raises(workbench.WorkbenchError, match="is no PEFT adapter"):
        launch(tiny_folder, adapter=tiny_folder)


@pytest.mark.parametrize("model_type", ["homemade", "llama"])
def test_a_models_own_code_runs_only_when_allowed(launch, folder, tmp_path, monkeypatch, model_type):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    yardstick, marker = library.Library(folder), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    edit_config(
        folder,
        model_type=model_type,
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    )
    if model_type == "llama":  # the library's own code serves
        library.run(launch(folder), yardstick, [PROMPT], 4)
    else:
        with pytest.raises(workbench.WorkbenchError, match="--trust-remote-code"):
            launch(folder)
        assert not marker.exists()
        library.run(launch(folder, trust_remote_code=True, in_kernel=None), yardstick, [PROMPT], 4)
    assert marker.exists() == (model_type == "homemade")


if VLLM_PYTHON:

    def test_real_vllm_serves_the_adapter(launch, tmp_path):
        base = tiny.save(
            "llama", tmp_path / "base", sizes={"head_dim": 64, "hidden_size": 192}, vocab_size=512
        )
        yardstick = train(base, tmp_path / "lora")
        yardstick.tolerance = 0.5
        options = {
            "engine": "vllm",
            "python": VLLM_PYTHON,
            "engine_arg": "--enforce-eager",
            "dtype": "bfloat16",
        }
        library.run(
            launch(base, adapter=tmp_path / "lora", in_kernel=None, **options), yardstick, [PROMPT], 4
        )
