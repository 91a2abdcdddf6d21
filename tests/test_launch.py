"""Launching, finding, replacing and stopping models."""

import gc
import os
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file

import workbench
from tests.support import SMOL, eventually, is_gone, library, servers, tiny
from tests.support.checkpoints import edit_config, edit_weights
from workbench.engines.rpc import messages
from workbench.engines.runners.transformers.loading import load
from workbench.planning.sources import source


def test_a_worker_holds_the_model_and_goes_with_it(launch, folder):
    model = launch(folder, in_kernel=None)
    pid, stream = model.pid, model.stream("Hi", ignore_eos=True)
    assert (model.name, model.status) == ("my modèl", "ready")
    assert pid != os.getpid()
    assert model.requests().origin[0] == "trial"
    model.stop()
    assert is_gone(pid)
    assert (model.status, model.pid, model in workbench.models()) == ("stopped", None, False)
    for use in (lambda: stream.reply, lambda: model.ask("Hi")):
        with pytest.raises(workbench.WorkbenchError, match="stopped"):
            use()


def test_a_worker_ends_with_a_killed_parent_that_has_forked(tiny_folder):
    code = (
        "import os, sys, time, workbench\n"
        "pid = workbench.launch(sys.argv[1]).pid\n"
        "if child := os.fork(): print(pid, child, flush=True)\n"
        "time.sleep(60)\n"
    )
    with subprocess.Popen([sys.executable, "-c", code, tiny_folder], stdout=subprocess.PIPE) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        parent.kill()
    try:
        assert eventually(lambda: is_gone(worker), seconds=5)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_worker_of_another_version_is_refused(launch, folder, monkeypatch):
    monkeypatch.setattr(messages, "PROTOCOL_VERSION", 0)
    with pytest.raises(workbench.WorkbenchError, match="Restart the kernel"):
        launch(folder, in_kernel=None)


def test_stopping_a_model_in_the_kernel_frees_its_weights(launch, folder, monkeypatch):
    loaded, real = [], load.load_model

    def load_model(*args):
        loaded.append(weakref.ref(model := real(*args)))
        return model

    monkeypatch.setattr(load, "load_model", load_model)
    model = launch(folder)
    stream = model.stream("Hi", max_tokens=2)
    assert (model.pid, bool(stream.reply.token_ids)) == (os.getpid(), True)
    model.stop()
    gc.collect()
    assert loaded[0]() is None


def test_the_notebooks_torch_defaults_do_not_matter(launch, folder):
    with torch.device("meta"):
        assert launch(folder).ask("Hi", max_tokens=1).token_ids


def test_launching_again_reuses_or_replaces(launch, folder):
    first = launch(folder)
    assert launch(f"{folder}/") is first
    with pytest.raises(workbench.WorkbenchError, match="more than the model's 8192"):
        launch(folder, context=10**6)
    assert first.status == "ready"

    second = launch(folder, context=512)
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    third = launch(folder, context=512)
    assert [model.status for model in (first, second, third)] == ["stopped", "stopped", "ready"]


def test_several_models_are_told_apart_by_name(launch, tiny_folder):
    one, two, other = (launch(tiny_folder, name=name) for name in ("Model-1", "Model-12", "Other"))
    assert workbench.models()[-3:] == [one, two, other]
    assert [workbench.get(name) for name in ("model-1", "MODEL-12", "o", None)] == [one, two, other, other]
    assert workbench.get(one) is one
    with pytest.raises(workbench.WorkbenchError, match="could be Model-1 or Model-12"):
        workbench.get("mod")
    with pytest.raises(workbench.WorkbenchError, match="Did you mean Other"):
        workbench.get("Othre")


def test_home_and_hub_urls_are_understood(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert source.normalize("~/my modèl") == str(folder)
    assert source.normalize(f"https://huggingface.co/{SMOL}/tree/main") == SMOL
    assert source.normalize(f"https://www.huggingface.co/{SMOL}/discussions#top") == SMOL
    page = "https://modelscope.cn/models/org/name/summary"
    assert (source.normalize(page), source.pasted_options(page)) == ("org/name", {"hub": "modelscope"})


def cut_short(folder):
    os.truncate(folder / "model.safetensors", 20_000)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_short, "cut short or damaged"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot be read"),
        (lambda f: edit_config(f, vocab_size=300), r"lm_head.weight has the shape \(264, 48\)"),
        (lambda f: edit_config(f, rope_parameters={"rope_type": "llama9"}), "rope type 'llama9'.* --upgrade"),
        (lambda f: edit_config(f, head_dim=None, hidden_size="48"), "value of the wrong type"),
        (lambda f: edit_config(f, architectures=["BertForMaskedLM"]), "not a causal language model"),
        (
            lambda f: edit_config(f, model_type="llama9"),
            "llama9.* install transformers --upgrade",
        ),
        (
            lambda f: edit_config(f, model_type="llama9", auto_map={"AutoModelForCausalLM": "a.B"}),
            "--trust-remote-code",
        ),
        (lambda f: edit_weights(f, lambda t: t.pop("model.norm.weight")), "lacks 1 .* model.norm.weight"),
        (lambda f: edit_weights(f, lambda t: t["model.norm.weight"].fill_(torch.nan)), "NaN or infinite"),
        (lambda f: [path.unlink() for path in f.glob("token*")], "okenizer"),
    ],
)
def test_a_broken_checkpoint_is_never_ready(launch, folder, damage, message):
    damage(folder)
    with pytest.raises(workbench.WorkbenchError, match=message):
        launch(folder)
    assert "ready" not in [model.status for model in workbench.models() if model.name == folder.name]


def test_a_workers_failure_to_load_keeps_its_log(launch, folder):
    edit_config(folder, hidden_act="nonsense")
    with pytest.raises(workbench.WorkbenchError, match=r"Loading failed .*nonsense"):
        launch(folder, in_kernel=None)
    model = workbench.get(folder.name)
    assert (model.status, model.pid) == ("failed", None)
    assert "Traceback" in model.logs()


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("/no/such/folder", {}, "neither a folder nor a Hub id"),
        ("", {}, "neither a folder nor a Hub id"),
        ("x" * 5000, {}, "File name too long|neither a folder"),
        ("gone.gguf", {}, "no file gone.gguf"),
        (object(), {}, "a GGUF file or a transformers model"),
        (SMOL, {"contxt": 5}, "Did you mean context"),
        (SMOL, {"engine": "llamacpp"}, "no engine llamacpp. Did you mean llama.cpp"),
        (
            SMOL,
            {"engine": "transformers", "tensor_parallel": 2},
            "not apply to transformers.* vllm or sglang",
        ),
        (SMOL, {"engine": "vllm", "in_kernel": True}, "--in-kernel does not apply to vllm"),
        (SMOL, {"engine": "vllm", "python": "/no/such/python"}, "is no interpreter"),
        (SMOL, {"engine": "sglang", "python": sys.executable}, "cannot import sglang"),
        (SMOL, {"engine": "sglang"}, "not installed. Run: %llm install sglang"),
        (SMOL, {"memory": "lots"}, "not a size"),
        (SMOL, {"memory": "0GB"}, "not a size"),
        ("https://huggingface.co/a/b/tree/main/Q4_K_M", {}, "no model's page.* OWNER/NAME:Q4_K_M"),
        (SMOL, {"idle": "10"}, "not a duration"),
        (SMOL, {"keep": True, "in_kernel": True}, "cannot outlive"),
        (f"hf.co/{SMOL}/tree/v2", {"revision": "v1"}, "names the revision v2"),
        (".", {"revision": "v1"}, "has no revisions"),
        (".", {"hub": "modelscope"}, "needs no hub"),
        (SMOL, {"engine": "mlx", "adapter": "."}, "--adapter does not apply to mlx"),
        (SMOL, {"device": "cuda:99", "name": "absent"}, "no device cuda:99"),
    ],
)
def test_a_wrong_launch_is_named(given, options, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        workbench.launch(given, **options)


def test_sharded_and_pickled_checkpoints_load(launch, folder, tmp_path):
    import transformers

    expected = launch(folder).complete("Hi", max_tokens=5).token_ids
    sharded = tmp_path / "sharded"
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(sharded, max_shard_size="30KB")
    tiny.byte_tokenizer().save_pretrained(sharded)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert len(list(sharded.glob("*.safetensors"))) > 1
    assert [launch(f).complete("Hi", max_tokens=5).token_ids for f in (sharded, folder)] == [expected] * 2


def test_a_checkpoint_of_mixed_dtypes_computes_in_one(launch, folder):
    def mix(tensors):
        tensors |= {name: t.half() if "q_proj" in name else t.float() for name, t in tensors.items()}

    edit_weights(folder, mix)
    library.run(launch(folder), library.Library(folder), [library.prompt_of(9, 0)], 6)
    assert launch(folder, dtype="bfloat16").ask("Hi", max_tokens=2).token_ids


@pytest.mark.parametrize("engine", ["transformers", "mlx"])
def test_every_spelling_of_rope_scaling_plans_and_loads_alike(launch, folder, engine):
    servers.need(engine)
    yarn, answers = {"factor": 4.0, "original_max_position_embeddings": 64}, []
    for spelling in (
        {"rope_parameters": yarn | {"rope_type": "yarn", "rope_theta": 1e4}},
        {"rope_scaling": yarn | {"rope_type": "yarn"}, "rope_theta": 1e4, "without": ["rope_parameters"]},
        {"rope_scaling": yarn | {"type": "yarn"}},
    ):
        edit_config(folder, max_position_embeddings=64, **spelling)
        model = launch(folder, engine=engine)
        answers.append(model.complete(library.prompt_of(99, 0), max_tokens=8, ignore_eos=True).token_ids)
        assert model._deployment.info.context == 256
    assert answers == [answers[0]] * 3
