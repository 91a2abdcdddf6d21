"""One model over several cards or machines."""

import os
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

import workbench
from tests.support import eventually, is_gone, servers, tiny
from tests.support.library import Library, check_every_schedule, prompt_of, run
from tests.test_managed import command_of, on_three_gpus
from tests.test_planner import GB, THREE_B
from workbench.engines.runners.transformers.loading import weights
from workbench.planning import launch_planner
from workbench.planning.machine import hardware
from workbench.planning.sizing import replicas
from workbench.types.errors import InputError, LaunchError, TooLargeError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Device, Hardware

TWENTY_B = replace(THREE_B, num_parameters=20 * GB, num_layers=40, num_heads=28, num_kv_heads=4)
CARDS = tuple(Device(f"cuda:{index}", free * GB, True, 24 * GB) for index, free in enumerate((8, 24, 23, 24)))


@pytest.fixture
def plan(tiny_folder, monkeypatch):
    """On four cards, one of them in use."""
    monkeypatch.setattr(hardware, "detect", lambda *_, **__: Hardware(Device("cpu", 64 * GB), 16, CARDS))
    monkeypatch.setattr(launch_planner.environments, "require", lambda *_: sys.executable)

    def plan(engine="transformers", facts=TWENTY_B, **options):
        monkeypatch.setattr(launch_planner, "read_facts", lambda _: facts)
        return launch_planner.LaunchPlanner(str(tiny_folder), LaunchOptions(**options)).plan_for(engine)

    return plan


def ids(plan):
    return [device.id for device in plan.devices]


def test_transformers_takes_more_cards_only_when_one_is_too_small(plan):
    assert ids(plan(facts=THREE_B)) == ["cuda:1"]
    spread = plan()
    assert (ids(spread), "spread over 2" in spread.notes[-1]) == (["cuda:1", "cuda:3"], True)
    assert weights._placement(spread) == {"device_map": "balanced", "max_memory": {1: 24 * GB, 3: 24 * GB}}
    assert spread.memory_bytes <= 48 * GB
    assert ids(plan(replicas=1)) == ids(spread)
    assert ids(plan(facts=THREE_B, device="cuda:2,cuda:1")) == ["cuda:1", "cuda:2"]
    with pytest.raises(TooLargeError, match=r"2 cards have 7.0 GB each free, as the fullest of them, cuda:0"):
        plan(device="cuda:0,cuda:1")
    with pytest.raises(TooLargeError, match=r"cuda:1 has 23\.0 GB free"):
        plan(device="cuda:1")


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        (
            "vllm",
            {"tensor_parallel": 3},
            "28 attention heads and 4 KV heads cannot be divided among 3.*2 or 4",
        ),
        ("vllm", {"device": "cuda:1,cuda:2,cuda:3"}, "cannot be divided among 3"),
        (
            "vllm",
            {"device": "cuda:1,cuda:2", "tensor_parallel": 4},
            "names 2 cards, and the model is split into 4",
        ),
        ("vllm", {"tensor_parallel": 4, "pipeline_parallel": 2}, "8 GPUs are needed"),
        ("vllm", {"pipeline_parallel": 41, "ray": "auto"}, "40 layers, too few for 41 stages"),
        ("vllm", {"tensor_parallel": 2, "ray": "auto", "memory": "9GB"}, "only vLLM learns on a cluster"),
        ("transformers", {"device": "cuda:1,cuda:7"}, "no device cuda:7"),
        ("transformers", {"device": "cuda:1,cuda:1"}, "names a card twice"),
        ("transformers", {"pipeline_parallel": 2}, "use vllm"),
        ("vllm", {"replicas": 2, "device": "cuda:1,cuda:2,cuda:3"}, "3 cards, and 2 replicas would use 2"),
        ("transformers", {"replicas": 5}, "5 replicas need 5 GPUs"),
        ("transformers", {"replicas": 2}, "For each of 2 replicas: The weights need 40.0 GB"),
    ],
)
def test_the_plan_refuses_what_cannot_be_divided(plan, engine, options, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        plan(engine, **options)


def test_replicas_get_cards_of_their_own_or_share_the_one_named(plan):
    pairs = plan("vllm", THREE_B, replicas=2, tensor_parallel=2)
    assert list(map(ids, pairs.replicas)) == [["cuda:1", "cuda:3"], ["cuda:2", "cuda:0"]]
    assert list(map(ids, plan(facts=THREE_B, replicas=2, device="cuda:0,cuda:2").replicas)) == [
        ["cuda:2"],
        ["cuda:0"],
    ]
    shared = plan(facts=THREE_B, replicas=2, device="cuda:1")
    assert [each.num_threads for each in shared.replicas] == [8, 8]
    assert 2 * shared.replicas[0].memory_bytes == shared.memory_bytes <= 24 * GB


def test_vllm_is_told_of_stages_cards_and_the_cluster(tmp_path):
    flags, environment = on_three_gpus("vllm", tmp_path, device="cuda:0,cuda:2")
    assert (flags["--tensor-parallel-size"], environment["CUDA_VISIBLE_DEVICES"]) == ("2", "2,0")
    options = LaunchOptions(tensor_parallel=4, pipeline_parallel=2, ray="10.0.0.1:6379")
    flags, environment = command_of(
        replicas.on_ray(Checkpoint("m", str(tmp_path), ""), TWENTY_B, options, "vllm")
    )
    expected = {
        "--tensor-parallel-size": "4",
        "--pipeline-parallel-size": "2",
        "--distributed-executor-backend": "ray",
    }
    assert flags.items() >= expected.items()
    assert not {"--kv-cache-memory-bytes", "--max-model-len", "--dtype"} & flags.keys()
    assert environment["RAY_ADDRESS"] == "10.0.0.1:6379"
    assert not {"VLLM_HOST_IP", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES"} & environment.keys()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    servers.need("mlx")
    return tiny.save("qwen2", tmp_path_factory.mktemp("qwen"), sizes={"num_hidden_layers": 3})


def test_a_pipeline_of_two_ranks_gives_one_ranks_tokens_and_outlives_a_lost_host(launch, qwen):
    sizes = {"kv_tokens": 272, "max_step_tokens": 64}
    model, library = launch(qwen, in_kernel=None, hosts=["127.0.0.1"] * 2, **sizes), Library(qwen, "eager")
    check_every_schedule(model, library, 40, shares_prefixes=True)
    single, prompts = launch(qwen, name="single", engine="mlx"), [prompt_of(9, seed) for seed in range(3)]
    replies = [[reply.token_ids for reply in run(each, library, prompts, 12)] for each in (model, single)]
    assert replies[0] == replies[1]
    assert model._deployment.info.weights_bytes < single._deployment.info.weights_bytes

    [follower], leader = psutil.Process(model.pid).children(), model.pid
    follower.send_signal(signal.SIGKILL)
    eventually(lambda: model.pid not in (None, leader) and model.status == "ready", 90)
    assert "the host 127.0.0.1 was lost" in model.logs()
    [follower] = psutil.Process(model.pid).children()
    model.stop()
    eventually(lambda: is_gone(follower.pid))


def test_a_host_that_cannot_take_part_is_named(launch, qwen, tmp_path, monkeypatch):
    (ssh := tmp_path / "ssh").write_text(
        '#!/bin/sh\necho "$5: Permission denied (publickey)." >&2; exit 255\n'
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(LaunchError, match=r"host 127.0.0.2 cannot take part \(127.0.0.2: Permission denied"):
        launch(qwen, in_kernel=None, hosts="127.0.0.1,127.0.0.2")
    for hosts, message in [
        ("studio.local,mini.local", "IPv4 addresses"),
        ("127.0.0.1," * 3 + "127.0.0.1", "too few"),
    ]:
        with pytest.raises(InputError, match=message):
            launch(qwen, in_kernel=None, hosts=hosts)
