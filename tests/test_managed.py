"""Servers that we start: their flags, their start-up, and the end of all their processes."""

import json
import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

import workbench
from tests.support import ROOT, SMOL, VLLM_PYTHON, eventually, is_gone, servers, tiny
from tests.test_planner import GB, THREE_B
from tests.test_structured import Part
from workbench.engines import registry
from workbench.engines.external.arguments import engine_arguments
from workbench.engines.external.server_engine import ServerLaunch
from workbench.planning.sizing.sizes import make_plan
from workbench.render.progress import ProgressBar
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Device, Hardware

# It ignores SIGTERM, and leaves behind a grandchild in another session.
STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run("sleep 300 &", shell=True, start_new_session=True)
running = serve()
time.sleep(300)
"""
# It drops each request, and exits a moment after the first.
DYING = """
import os, threading, time
from tests.support.servers import _Handler
def drop(handler):
    print("KeyError: the scheduler lost it", flush=True)
    threading.Timer(2, os._exit, [1]).start()
    handler.close_connection = True
_Handler.do_POST = drop
running = serve()
time.sleep(300)
"""


@pytest.fixture
def start(launch, plugins):
    return lambda source, engine, **options: launch(
        source, engine=engine, in_kernel=None, device=None, **options
    )


def tree(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def listening(pids):
    connections = [connection for pid in pids for connection in psutil.Process(pid).net_connections()]
    return {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}


@pytest.fixture
def stages(monkeypatch):
    seen = []
    monkeypatch.setattr(ProgressBar, "show", lambda _, progress: seen.append(progress.stage))
    return seen


def test_another_packages_engine_runs_in_private(start, smol_gguf, stages):
    servers.need("llama-server")
    model = start(smol_gguf, "llama-server", max_batch=1, engine_arg=["--ctx-size 256"])
    assert model.ask("What is the capital of Peru?", max_tokens=12, temperature=0).text.endswith("Lima.")
    assert (model._deployment.info.context, "Reading the file" in stages) == (256, True)
    assert listening(tree(model.pid)) == {"127.0.0.1"}
    with pytest.raises(workbench.WorkbenchError, match="--dtype does not apply to llama-server"):
        start(smol_gguf, "llama-server", dtype="float16")


def test_a_broken_entry_point_is_named_and_harms_no_other(start, tiny_folder):
    assert {"broken", "script", "vllm"} <= set(registry.names())
    with pytest.raises(workbench.WorkbenchError, match=r"broken cannot be loaded .*Gone"):
        start(tiny_folder, "broken")


def test_stop_ends_every_descendant(start, tiny_folder):
    model = start(tiny_folder, "script", engine_arg=STUBBORN)
    pids = tree(model.pid)
    assert len(pids) == 3
    model.stop()
    assert all(map(is_gone, pids))


def test_every_descendant_ends_with_a_killed_kernel(tiny_folder, tmp_path):
    code = (
        "import sys, time, workbench\n"
        "print(workbench.launch(sys.argv[1], engine='script', engine_arg=sys.argv[2]).pid, flush=True)\n"
        "time.sleep(60)"
    )
    paths = {"PYTHONPATH": f"{servers.write_package(tmp_path)}:{ROOT}", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", code, tiny_folder, STUBBORN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | paths) as kernel:
        pids = tree(int(kernel.stdout.readline()))
        assert list(tmp_path.glob("workbench-*"))
        kernel.kill()
    assert eventually(lambda: all(map(is_gone, pids)), seconds=5)
    assert not list(tmp_path.glob("workbench-*"))


def test_an_interrupt_while_it_starts_ends_it(start, tiny_folder, monkeypatch):
    pids = []

    def interrupt(_, progress):
        pid = progress.stage == "Starting script" and workbench.get().pid  # told a moment after the stage
        if pid and len(found := tree(pid)) > 1:
            pids.extend(found)
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "show", interrupt)
    with pytest.raises(KeyboardInterrupt):
        start(tiny_folder, "script", engine_arg="import time; time.sleep(300)")
    assert all(map(is_gone, pids))


def test_a_failed_start_shows_the_first_error_of_its_log(start, tiny_folder):
    code = "print('(Worker) ERROR Value' + 'Error: No room for the cache.'); raise RuntimeError('See above')"
    with pytest.raises(
        workbench.WorkbenchError, match=r"status 1 while starting \(ValueError: No room for the cache\)"
    ):
        start(tiny_folder, "script", engine_arg=code)
    assert "See above" in workbench.get().logs()


def test_a_server_that_dies_of_the_self_test_is_quoted(start, tiny_folder):
    with pytest.raises(workbench.WorkbenchError, match=r"status 1 \(KeyError: the scheduler lost it\)"):
        start(tiny_folder, "script", engine_arg=DYING)


def test_a_server_that_dies_later_is_started_again(start, tiny_folder):
    model = start(tiny_folder, "script", engine_arg=STUBBORN)
    pids = tree(model.pid)
    [server] = [pid for pid in pids[1:] if psutil.Process(pid).name() != "sleep"]
    os.kill(server, signal.SIGKILL)
    assert eventually(lambda: model.pid not in (None, pids[0]) and all(map(is_gone, pids)))
    assert model.ask("Hi").text == "Hi"
    assert "script was killed" in model._deployment.info.notes[0]


def test_engine_arguments_keep_their_values_whole():
    given = ["--seed 3", '--hf-overrides={"a": 1}', '--limit {"b": 2}', "--sizes 1 2 --eager"]
    expected = [
        "--seed",
        "3",
        '--hf-overrides={"a": 1}',
        "--limit",
        '{"b": 2}',
        "--sizes",
        "1",
        "2",
        "--eager",
    ]
    assert engine_arguments(given) == expected


@pytest.mark.parametrize("argument", ["--host 0.0.0.0", "--hos=::", "--api_key=x", "--uds"])
def test_an_engine_argument_cannot_open_the_server_up(argument, start, launch, tiny_folder):
    running = launch(tiny_folder)
    with pytest.raises(workbench.WorkbenchError, match="cannot be passed on"):
        start(tiny_folder, "script", engine_arg=argument)
    assert running.status == "ready"


def on_three_gpus(engine, folder, **options):
    gpus = tuple(Device(f"cuda:{n}", free * GB, True, 80 * GB) for n, free in enumerate((10, 60, 70)))
    machine, asked = Hardware(Device("cpu", 64 * GB), 8, gpus), LaunchOptions(**options)
    return command_of(make_plan(Checkpoint("m", str(folder), ""), THREE_B, machine, asked, engine))


def command_of(plan):
    folder = plan.checkpoint.path
    launch = ServerLaunch(
        python="python", path="/m", name="m", port=1234, api_key="KEY", folder=folder, options={}, _plan=plan
    )
    server = registry.find(plan.engine).server
    command = server.command(launch)
    assert "KEY" not in command
    return dict(pairwise([*command, ""])), server.environment(launch)


OPTIONS = {
    "tensor_parallel": 2,
    "context": 4096,
    "dtype": "float16",
    "quantize": "8bit",
    "prefix_cache": False,
}


def test_vllm_gets_our_options_and_leaves_room_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    flags, environment = on_three_gpus("vllm", tmp_path, **OPTIONS)
    expected = {
        "--tensor-parallel-size": "2",
        "--max-model-len": "4096",
        "--dtype": "float16",
        "--quantization": "fp8",
    }
    assert flags.items() >= expected.items()
    assert ("--no-enable-prefix-caching" in flags, "--port" in flags) == (True, False)
    assert environment.items() >= {"CUDA_VISIBLE_DEVICES": "7,5", "VLLM_NO_USAGE_STATS": "1"}.items()

    flags, _ = on_three_gpus("vllm", tmp_path)
    assert float(flags["--gpu-memory-utilization"]) * 80 == pytest.approx(6 + 63 / 2, abs=0.1)
    assert int(flags["--kv-cache-memory-bytes"]) == pytest.approx(31.5 * GB, rel=0.01)


def test_the_users_own_sizes_and_parallelism_go_before_ours(tmp_path):
    flags, environment = on_three_gpus("vllm", tmp_path, engine_arg="--gpu-memory-utilization 0.8 -pp 2")
    assert not {"--kv-cache-memory-bytes", "--gpu-memory-utilization"} & flags.keys()
    assert "CUDA_VISIBLE_DEVICES" not in environment


def test_sglang_gets_our_options_and_its_key_in_a_file(tmp_path):
    flags, _ = on_three_gpus("sglang", tmp_path, **OPTIONS)
    expected = {
        "--tp-size": "2",
        "--context-length": "4096",
        "--host": "127.0.0.1",
        "--max-total-tokens": "262144",
    }
    assert flags.items() >= expected.items()
    assert {"--disable-radix-cache", "--enable-metrics"} <= flags.keys()
    assert json.loads(Path(flags["--config"]).read_text()) == {"api-key": "KEY"}


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("{% if tools %}<tool_call>", {}, [("hermes", None), ("qwen25", None)]),
        (
            "{{ tools }}<tool_call><parameter= add_generation_prompt enable_thinking <think>",
            {},
            [("qwen3_coder", "qwen3")] * 2,
        ),
        ("add_generation_prompt <think>", {}, [(None, "deepseek_r1"), (None, "deepseek-r1")]),
        (
            "{{ tools }} <think> add_generation_prompt",
            {"tool_format": "llama3"},
            [("llama3_json", None), ("llama3", None)],
        ),
    ],
)
def test_servers_get_the_parsers_of_the_template(tmp_path, template, options, expected):
    (tmp_path / "chat_template.jinja").write_text(template)
    flags = [on_three_gpus(engine, tmp_path, **options)[0] for engine in ("vllm", "sglang")]
    assert [(given.get("--tool-call-parser"), given.get("--reasoning-parser")) for given in flags] == expected


if VLLM_PYTHON:

    def test_real_vllm_takes_shapes_tools_and_scoring(start, smol):
        options = {"python": VLLM_PYTHON, "engine_arg": "--enforce-eager", "tool_format": "hermes"}
        model = start(SMOL, "vllm", name="served", **options)
        assert isinstance(model.ask("A part?", schema=Part, max_tokens=80).parsed, Part)
        assert model.ask("Hi", choices=["a", "b"]).text + model.ask("Hi", regex="[c]d").text in ("acd", "bcd")
        tools = [{"name": "pick", "parameters": Part.model_json_schema() | {"additionalProperties": False}}]
        [call] = model.ask("Pick one.", tools=tools, tool_choice="pick", max_tokens=99).tool_calls
        Part.model_validate(call.arguments)
        for prompt in ("The capital of France is", [{"role": "user", "content": "Hi"}]):
            theirs, ours = (m.score(" Paris, I think", prompt).logprob[0] for m in (model, smol))
            assert theirs == pytest.approx(ours, abs=0.01)

    def test_real_vllm_on_two_ranks_gives_our_tokens(start, launch, tmp_path):
        sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        folder = tiny.save("llama", tmp_path, sizes=sizes)
        options = {"python": VLLM_PYTHON, "engine_arg": "--enforce-eager", "kv_tokens": 2048}
        split = start(folder, "vllm", name="split", tensor_parallel=2, **options)
        theirs, ours = (m.ask("Count.", max_tokens=20, temperature=0) for m in (split, launch(folder)))
        assert theirs.token_ids == ours.token_ids
        assert listening(tree(split.pid)) <= {"127.0.0.1"}

    def test_real_vllm_starts_in_private_and_goes_whole(start, stages):
        model = start(SMOL, "vllm", name="served", python=VLLM_PYTHON, engine_arg="--enforce-eager")
        pids = tree(model.pid)
        assert "Lima" in model.ask("What is the capital of Peru?", max_tokens=12).text
        assert {"Loading weights", "Starting the server"} <= set(stages)
        assert listening(pids) <= {"127.0.0.1"}
        model.stop()
        assert len(pids) > 2
        assert all(map(is_gone, pids))

    def test_real_vllm_names_a_flag_that_it_lacks(start, tiny_folder):
        with pytest.raises(workbench.WorkbenchError, match="unrecognized arguments: --no-such-flag"):
            start(tiny_folder, "vllm", python=VLLM_PYTHON, engine_arg="--no-such-flag")
