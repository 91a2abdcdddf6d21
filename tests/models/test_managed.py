"""Real servers that we start."""

import psutil
import pytest

import workbench
from tests.support import SMOL, VLLM_PYTHON, is_gone, process_tree, servers, tiny
from tests.support.samples import Part
from workbench.render.progress import ProgressBar


def listening(pids):
    connections = [connection for pid in pids for connection in psutil.Process(pid).net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}


@pytest.fixture
def stages(monkeypatch):
    seen = []
    monkeypatch.setattr(ProgressBar, "show", lambda _, progress: seen.append(progress.stage))
    return seen


def test_another_packages_engine_runs_in_private(launch_server, smol_gguf, stages):
    servers.need("llama-server")
    model = launch_server(smol_gguf, "llama-server", max_batch=1, engine_arg=["--ctx-size 256"])
    assert model.ask("What is the capital of Peru?", max_tokens=12, temperature=0).text.endswith("Lima.")
    assert (model._deployment.info.context, "Reading the file" in stages) == (256, True)
    assert listening(process_tree(model.pid)) == {"127.0.0.1"}
    with pytest.raises(workbench.WorkbenchError, match="--dtype does not apply to llama-server"):
        launch_server(smol_gguf, "llama-server", dtype="float16")


if VLLM_PYTHON:

    def test_real_vllm_takes_shapes_tools_and_scoring(launch_server, smol):
        options = {"python": VLLM_PYTHON, "engine_arg": "--enforce-eager", "tool_format": "hermes"}
        model = launch_server(SMOL, "vllm", name="served", **options)
        assert isinstance(model.ask("A part?", schema=Part, max_tokens=80).parsed, Part)
        assert model.ask("Hi", choices=["a", "b"]).text + model.ask("Hi", regex="[c]d").text in ("acd", "bcd")
        tools = [{"name": "pick", "parameters": Part.model_json_schema() | {"additionalProperties": False}}]
        [call] = model.ask("Pick one.", tools=tools, tool_choice="pick", max_tokens=99).tool_calls
        Part.model_validate(call.arguments)
        for prompt in ("The capital of France is", [{"role": "user", "content": "Hi"}]):
            theirs, ours = (m.score(" Paris, I think", prompt).logprob[0] for m in (model, smol))
            assert theirs == pytest.approx(ours, abs=0.01)

    def test_real_vllm_on_two_ranks_gives_our_tokens(launch_server, launch, tmp_path):
        sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        folder = tiny.save("llama", tmp_path, sizes=sizes)
        options = {"python": VLLM_PYTHON, "engine_arg": "--enforce-eager", "kv_tokens": 2048}
        split = launch_server(folder, "vllm", name="split", tensor_parallel=2, **options)
        theirs, ours = (m.ask("Count.", max_tokens=20, temperature=0) for m in (split, launch(folder)))
        assert theirs.token_ids == ours.token_ids
        assert listening(process_tree(split.pid)) <= {"127.0.0.1"}

    def test_real_vllm_starts_in_private_and_goes_whole(launch_server, stages):
        model = launch_server(SMOL, "vllm", name="served", python=VLLM_PYTHON, engine_arg="--enforce-eager")
        pids = process_tree(model.pid)
        assert "Lima" in model.ask("What is the capital of Peru?", max_tokens=12).text
        assert {"Loading weights", "Starting the server"} <= set(stages)
        assert listening(pids) <= {"127.0.0.1"}
        model.stop()
        assert len(pids) > 2
        assert all(map(is_gone, pids))

    def test_the_metrics_that_we_read_are_vllms(launch_server):
        model = launch_server(SMOL, "vllm", python=VLLM_PYTHON, engine_arg="--enforce-eager", max_batch=2)
        for _ in range(2):
            model.ask("Say it. " * 60, max_tokens=2)
        gauges = servers.busy_gauges(model, num_at_once=2)
        assert (gauges.waiting, gauges.preemptions, 0 < gauges.kv_usage < 1) == (1, 0, True)
        assert 0 < gauges.cached_tokens < gauges.prompt_tokens
        assert gauges.generated_tokens >= 4

    def test_real_vllm_starts_a_hybrid_in_the_planned_cache(launch_server, tmp_path):
        sizes = {"hidden_size": 256, "head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        folder = tiny.save("qwen3-next-hybrid", tmp_path, sizes=sizes | {"num_attention_heads": 4})
        options = {"python": VLLM_PYTHON, "engine_arg": "--enforce-eager", "dtype": "bfloat16"}
        model = launch_server(folder, "vllm", kv_tokens=4096, max_batch=2, **options)
        assert model._deployment.info.context >= model._deployment.plan.context == 4096

    def test_real_vllm_names_a_flag_that_it_lacks(launch_server, tiny_folder):
        with pytest.raises(workbench.WorkbenchError, match="unrecognized arguments: --no-such-flag"):
            launch_server(tiny_folder, "vllm", python=VLLM_PYTHON, engine_arg="--no-such-flag")
