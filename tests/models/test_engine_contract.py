"""Every real engine keeps the Engine's contract."""

import pytest
from msgspec.structs import replace

from tests.support import VLLM_PYTHON, servers, tiny
from tests.support.cluster import ray_cluster
from tests.support.engine_contract import EngineContract, plan_of
from workbench.types.options import LaunchOptions

ENGINES = {
    "transformers in the kernel": {"engine": "transformers", "in_kernel": True, "device": "cpu"},
    "transformers": {"engine": "transformers"},
    "llama.cpp": {"engine": "llama.cpp"},
    "mlx": {"engine": "mlx"},
    "llama-server": {"engine": "llama-server"},
    "two replicas": {"engine": "llama.cpp", "replicas": 2},
    "two nodes of Ray": {"engine": "llama.cpp", "replicas": 2, "ray": True, "threads": 1},
}
if VLLM_PYTHON:
    ENGINES["vllm"] = {"engine": "vllm", "python": VLLM_PYTHON, "engine_arg": "--enforce-eager"}


@pytest.fixture(scope="module")
def cluster():
    servers.need("ray")
    with ray_cluster(2, 2) as started:  # with room for the engine that one test closes
        yield started


class TestRealEngines(EngineContract):
    @pytest.fixture(scope="class", params=ENGINES)
    @classmethod
    def plan(cls, request, tiny_folder, tiny_gguf, plugins, tmp_path_factory):
        options = LaunchOptions(name="tiny", max_batch=2, **ENGINES[request.param])
        servers.need(options.engine)
        if options.ray:
            options = replace(options, ray=request.getfixturevalue("cluster").address)
        path = tiny_gguf if options.engine.startswith("llama") else tiny_folder
        if options.engine == "vllm":  # it has no kernel for heads so small
            path = tiny.save("llama", tmp_path_factory.mktemp("wide"), sizes={"head_dim": 64})
        return plan_of(path, options)
