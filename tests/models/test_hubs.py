"""Planning from a hub, downloading and the cache, through both hubs' real clients."""

import errno
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

import workbench
from tests.support import SMOL, hubs, tiny
from tests.support.checkpoints import edit_config, fetch, metadata_of
from workbench.engines.environments import has_extra
from workbench.planning.sources import huggingface

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Large enough that a header is a small part of the file."""
    return [
        hubs.files_of(
            tiny.save(
                "llama",
                tmp_path_factory.mktemp("v"),
                seed=seed,
                sizes={"intermediate_size": 4096, "hidden_size": 192, "head_dim": 32},
            )
        )
        for seed in range(2)
    ]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "modelscope"))


@pytest.fixture
def hub(versions, empty_cache, monkeypatch):
    with hubs.serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)  # after the client was imported, as in a notebook
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", server.url)
        monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        server.repos["org/tiny"] = {"main": versions[0], "master": versions[0], "v2": versions[1]}
        yield server


@pytest.fixture(params=["huggingface", "modelscope"])
def name(request):
    if request.param == "modelscope" and not has_extra("modelscope"):
        pytest.skip("modelscope is not installed")
    return request.param


def test_a_plan_reads_only_headers_and_the_launch_runs_it(hub, name, launch, versions):
    plan = workbench.plan("org/tiny", hub=name, device="cpu", kv_tokens=1024, context=256)
    row = plan.engines.loc["transformers"]
    assert (plan.engine, row["dtype"], row.concurrency) == ("transformers", "float32", 4)
    assert row.download_bytes == sum(map(len, versions[0].values()))
    assert "only GGUF" in plan.engines.problem["llama.cpp"]
    assert hub.sent[WEIGHTS] < len(versions[0][WEIGHTS]) / 10
    assert workbench.cache(hub=name).size_bytes.sum() == 0

    info = launch("org/tiny", hub=name, kv_tokens=1024, context=256)._deployment.info
    assert (info.context, info.kv_bytes) == (row.context, row.kv_tokens * row.kv_bytes_per_token)
    assert info.weights_bytes == pytest.approx(row.weights_bytes, rel=0.01)
    assert workbench.plan("org/tiny", hub=name).engines.download_bytes["transformers"] == 0


def test_what_cannot_fit_is_refused_before_the_download_unless_forced(hub, launch, versions):
    plan = workbench.plan("org/tiny", memory="1MB", device="cpu")
    with pytest.raises(
        workbench.WorkbenchError, match=r"What would fit: a higher --memory.* --force"
    ) as refusal:
        launch("org/tiny", memory="1MB", in_kernel=None)
    assert (plan.engine, plan.reason) == (None, str(refusal.value))
    assert hub.sent[WEIGHTS] < len(versions[0][WEIGHTS]) / 2
    assert "It is forced" in launch("org/tiny", memory="1MB", force=True)._repr_mimebundle_()["text/plain"]


def test_a_saved_config_pins_the_commit(hub, launch, versions, endpoint, tmp_path):
    model = launch("org/tiny")
    answer, commit = model.complete("Hi", max_tokens=8).token_ids, model.info.revision
    assert commit[:12] in model._repr_mimebundle_()["text/plain"]
    endpoint.save(path := tmp_path / "serve.toml")
    workbench.serve(config=path)
    assert model.status == "ready"
    model.stop()
    hub.repos["org/tiny"] = {"main": versions[1], "old": versions[0]}
    workbench.serve(config=path)
    again = workbench.get("tiny")
    assert (again.info.revision, again.complete("Hi", max_tokens=8).token_ids) == (commit, answer)


def test_a_revision_is_another_model_and_a_moved_branch_replaces(hub, name, launch, versions):
    def answer(**options):
        return launch("org/tiny", hub=name, **options).complete("Hi", max_tokens=8).token_ids

    first = launch("org/tiny", hub=name)._deployment.plan.checkpoint.path
    assert answer() != (second := answer(revision="v2"))
    with pytest.raises(workbench.WorkbenchError, match="v3"):
        answer(revision="v3")
    if name == "huggingface":
        hub.repos["org/tiny"]["main"] = versions[1]
        assert workbench.plan("org/tiny").engine == "transformers"
        seen_by_others = huggingface_hub.try_to_load_from_cache("org/tiny", WEIGHTS)
        assert seen_by_others.startswith(first)
        assert answer() == second


def test_a_commit_that_changes_no_file_of_the_model_costs_nothing(hub, launch, versions):
    model = launch("org/tiny")
    hub.repos["org/tiny"]["main"] = versions[0] | {"README.md": b"New words"}
    hub.sent.clear()
    assert launch("org/tiny") is model
    assert workbench.plan("org/tiny", context=64).engines.download_bytes["transformers"] == 0
    assert (launch("org/tiny", context=64).status, hub.sent.total()) == ("ready", 0)


def test_an_edited_config_in_the_cache_is_left_as_it_is(hub, name, launch):
    edit_config(
        Path(launch("org/tiny", hub=name)._deployment.plan.checkpoint.path), max_position_embeddings=512
    )
    assert launch("org/tiny", hub=name)._deployment.info.context == 512


def test_a_mistyped_id_is_named(hub, name, launch):
    with pytest.raises(workbench.WorkbenchError, match=r"org/tinny.* Check the spelling"):
        launch("org/tinny", hub=name)
    launch("org/tiny", hub=name)
    for typed in ("org/tinny", "Org/Tiny", "tiny"):
        with pytest.raises(workbench.WorkbenchError, match=r"Did you mean org/tiny\? Check the"):
            workbench.plan(typed, hub=name)


def test_a_gated_repository_says_how_to_get_in(hub, launch):
    hub.gated.add("org/tiny")
    with pytest.raises(workbench.WorkbenchError, match=r"org/tiny is gated\. Accept its terms"):
        launch("org/tiny")


def test_without_a_network_only_a_cached_copy_launches(hub, launch):
    expected = (model := launch("org/tiny")).complete("Hi", max_tokens=4).token_ids
    hub.shutdown()
    hub.server_close()
    assert launch("org/tiny") is model
    again = launch("org/tiny", name="again")
    assert again.complete("Hi", max_tokens=4).token_ids == expected
    assert "its cached copy" in again._deployment.info.notes[0]
    for source, options in (("org/other", {}), ("org/tiny", {"revision": "v2"})):
        with pytest.raises(workbench.WorkbenchError, match="not in the cache and cannot be downloaded"):
            launch(source, **options)


@pytest.fixture
def waits(monkeypatch):
    """This lists the seconds that the Hub's client and we would have slept."""
    clock = SimpleNamespace(**vars(time) | {"sleep": (slept := []).append})
    for module in (huggingface, huggingface_hub.utils._http):
        monkeypatch.setattr(module, "time", clock)
    return slept


@pytest.mark.parametrize("kind", ["info", "tree", "range", "file"])
def test_a_passing_error_is_waited_out(hub, waits, kind):
    hub.faults[kind] = [(503, {}), (429, {"Retry-After": "3"})]
    assert metadata_of("org/tiny").num_parameters
    assert fetch("org/tiny").stamps
    assert (hub.faults[kind], max(waits) >= 3, sum(waits) < 10) == ([], True, True)


@pytest.mark.parametrize(
    ("kind", "status", "headers", "message"),
    [
        ("info", 503, {}, r"failed to give org/tiny \(HTTP 503\)\. Try again later"),
        ("info", 429, {"Retry-After": "300"}, "limits your requests.* in 300 s"),
        (
            "info",
            401,
            {"X-Error-Message": "Invalid credentials in Authorization header"},
            "not accept your token",
        ),
        ("info", 403, {"X-Error-Message": "Access to this resource is disabled."}, "refuses.* is disabled"),
        ("range", 451, {"X-Error-Message": "Not in your region"}, "refuses.*HTTP 451: Not in your region"),
        ("file", 403, {"X-Error-Message": "Storage limit reached"}, "refuses.* Storage limit reached"),
    ],
)
def test_the_hubs_own_reason_is_given(hub, waits, kind, status, headers, message):
    hub.faults[kind] = [(status, headers)] * 20
    with pytest.raises(workbench.WorkbenchError, match=message):
        metadata_of("org/tiny"), fetch("org/tiny")
    assert sum(waits) < 3


def test_a_mirror_that_names_a_commit_which_it_lacks_gives_that_of_its_files(hub):
    commit = huggingface_hub.HfApi(endpoint=hub.url).model_info("org/tiny").sha
    hub.stale_commit = "a" * 40
    assert fetch("org/tiny").commit == commit


def test_a_copy_that_was_fetched_by_its_commit_stands_only_for_that(hub, launch, waits):
    commit = huggingface_hub.HfApi(endpoint=hub.url).model_info("org/tiny", revision="v2").sha
    launch("org/tiny", revision=commit)
    hub.shutdown()
    hub.server_close()
    assert workbench.plan("org/tiny", revision=commit).engine == "transformers"
    with pytest.raises(workbench.WorkbenchError, match="not in the cache"):
        launch("org/tiny", name="main")
    assert waits == []


def test_all_that_the_library_would_read_is_fetched(hub, folder):
    tiny.byte_tokenizer({"default": tiny.TEMPLATE, "tool_use": "{{ tools }}"}).save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="50KB")
    files = {
        name.replace("model-", "part-"): data
        for name, data in hubs.files_of(folder).items()
        if name != WEIGHTS
    }
    files[f"{WEIGHTS}.index.json"] = files[f"{WEIGHTS}.index.json"].replace(b'"model-', b'"part-')
    hub.repos["org/odd"] = {"main": files | {"consolidated.safetensors": b"", "onnx/model.safetensors": b""}}
    assert hubs.files_of(Path(fetch("org/odd").path)) == files
    assert "additional_chat_templates/tool_use.jinja" in files


def test_modelscopes_older_cache_serves_the_revision_that_it_holds(hub, tiny_folder, tmp_path, launch):
    if not has_extra("modelscope"):
        pytest.skip("modelscope is not installed")
    older = shutil.copytree(tiny_folder, tmp_path / "modelscope/hub/models/org/gone-2___5")
    assert workbench.plan("org/gone-2.5", hub="modelscope").engine == "transformers"
    (older / ".mv").write_text("Revision:v1,CreatedAt:1")
    with pytest.raises(workbench.WorkbenchError, match="has no model"):
        launch("org/gone-2.5", hub="modelscope")


def test_a_full_disk_is_named_before_or_during_the_download(hub, launch, monkeypatch):
    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as small:
        small.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5000))
        with pytest.raises(
            workbench.WorkbenchError, match=r"has 5 kB free, and the download is 10 MB.* HF_HOME"
        ):
            launch("org/tiny")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fill_up)
    with pytest.raises(workbench.WorkbenchError, match=r"is full\. Free some space"):
        launch("org/tiny")


def test_a_cached_file_that_was_cut_short_is_fetched_again(hub, name, launch):
    model = launch("org/tiny", hub=name)
    model.stop()
    os.truncate(Path(model._deployment.plan.checkpoint.path, WEIGHTS), 20_000)
    assert launch("org/tiny", hub=name).status == "ready"


def test_only_the_chosen_quantization_is_downloaded_and_then_found_offline(hub, monkeypatch):
    hub.repos["org/repo"] = {"main": {file: file.encode() for file in hubs.GGUF_FILES}}
    checkpoint = fetch("org/repo:Q8_0")
    assert (checkpoint.path.endswith(hubs.GGUF_FILES[8]), checkpoint.is_gguf, sorted(hub.sent)) == (
        True,
        True,
        hubs.GGUF_FILES[8:],
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/repo:Q8_0") == checkpoint
    with pytest.raises(workbench.WorkbenchError, match="not in the cache"):
        fetch("org/repo:F16")


def test_the_cache_lists_sizes_and_removes_only_what_is_named_and_unused(
    hub, name, launch, versions, tmp_path
):
    hub.repos["org/tiny-2"] = hub.repos["org/tiny"]
    model, other = launch("org/tiny", hub=name), launch("org/tiny-2", hub=name)
    listed = workbench.cache().set_index("model")
    assert listed.size_bytes["org/tiny"] == pytest.approx(sum(map(len, versions[0].values())), rel=0.01)
    for wanted, message in (
        ("org/tiny", "%llm stop tiny"),
        ("org/tin", "Did you mean org/tiny"),
        ("..", "No"),
    ):
        with pytest.raises(workbench.WorkbenchError, match=message):
            workbench.cache(remove=wanted)
    model.stop()
    (link := tmp_path / "link").symlink_to(model._deployment.plan.checkpoint.path)
    linked = launch(link)
    with pytest.raises(workbench.WorkbenchError, match="link is running"):
        workbench.cache(remove="org/tiny")
    linked.stop()
    assert workbench.cache(remove="org/tiny").model.tolist() == ["org/tiny-2"]
    assert not Path(listed.path["org/tiny"]).exists()
    assert launch("org/tiny-2", hub=name) is other


def test_the_real_hub_is_planned_from_headers_and_reports_its_bytes(empty_cache):
    row = workbench.plan(SMOL, device="cpu").engines.loc["transformers"]
    assert (row.kv_bytes_per_token, row.context, workbench.cache().size_bytes.sum()) == (46_080, 8192, 0)
    progress = []
    fetch(SMOL, progress.append)
    assert progress[-1].done == progress[-1].total == row.download_bytes > 260e6
    assert any(1e6 < report.done < report.total for report in progress)
