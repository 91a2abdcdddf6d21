"""Plans for one model over several cards or machines."""

from functools import partial

import pytest

import workbench
from tests.support.plans import GB, THREE_B, TWENTY_B, command_of, device_ids, on_four_cards, on_three_gpus
from workbench.engines.specs.built_in import VLLM
from workbench.planning.sizing import replicas
from workbench.types.errors import TooLargeError
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint


@pytest.fixture
def plan(scripted_folder):
    return partial(on_four_cards, scripted_folder)


def test_transformers_takes_more_cards_only_when_one_is_too_small(plan):
    assert device_ids(plan(metadata=THREE_B)) == ["cuda:1"]
    spread = plan()
    assert (device_ids(spread), "spread over 2" in spread.notes[-1]) == (["cuda:1", "cuda:3"], True)
    assert spread.memory_bytes <= 48 * GB
    assert device_ids(plan(replicas=1)) == device_ids(spread)
    assert device_ids(plan(metadata=THREE_B, device="cuda:2,cuda:1")) == ["cuda:1", "cuda:2"]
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
    assert list(map(device_ids, pairs.replicas)) == [["cuda:1", "cuda:3"], ["cuda:2", "cuda:0"]]
    assert list(map(device_ids, plan(metadata=THREE_B, replicas=2, device="cuda:0,cuda:2").replicas)) == [
        ["cuda:2"],
        ["cuda:0"],
    ]
    shared = plan(metadata=THREE_B, replicas=2, device="cuda:1")
    assert [each.num_threads for each in shared.replicas] == [8, 8]
    assert 2 * shared.replicas[0].memory_bytes == shared.memory_bytes <= 24 * GB


def test_vllm_is_told_of_stages_cards_and_the_cluster(tmp_path):
    flags, environment = on_three_gpus("vllm", tmp_path, device="cuda:0,cuda:2")
    assert (flags["--tensor-parallel-size"], environment["CUDA_VISIBLE_DEVICES"]) == ("2", "2,0")
    options = LaunchOptions(tensor_parallel=4, pipeline_parallel=2, ray="10.0.0.1:6379")
    flags, environment = command_of(replicas.on_ray(Checkpoint("m", str(tmp_path)), TWENTY_B, options, VLLM))
    expected = {
        "--tensor-parallel-size": "4",
        "--pipeline-parallel-size": "2",
        "--distributed-executor-backend": "ray",
    }
    assert flags.items() >= expected.items()
    assert not {"--kv-cache-memory-bytes", "--max-model-len", "--dtype"} & flags.keys()
    assert environment["RAY_ADDRESS"] == "10.0.0.1:6379"
    assert not {"VLLM_HOST_IP", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES"} & environment.keys()
