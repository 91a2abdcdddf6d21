"""Translate launch options into the flags and environment variables of vLLM and SGLang."""

import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from workbench.engines.external.arguments import has_flag
from workbench.engines.external.parser_flags import parser_flags, takes_tools
from workbench.engines.external.server_engine import ServerEngine, ServerLaunch
from workbench.types.media import DEFAULT_FRAMES
from workbench.types.plan import Checkpoint, Plan

_OPTIONS = (
    *("device", "dtype", "quantize", "context", "memory", "kv_tokens"),
    *("max_batch", "max_step_tokens", "prefix_cache", "tensor_parallel", "trust_remote_code", "tool_format"),
)
_MORE_GPUS = (
    *("--pipeline-parallel-size", "--data-parallel-size", "--tensor-parallel-size", "-pp", "-dp", "-tp"),
    *("--pp-size", "--dp-size", "--tp-size"),
)
SGLANG_STATES_PER_REQUEST = 5  # with fewer, it lowers the number of requests that run at once
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _flags(values: Mapping[str, object]) -> list[str]:
    """Turn a mapping into command-line arguments. True is a bare flag; None and False are left out."""
    return [
        word
        for flag, value in values.items()
        if value is not None and value is not False
        for word in ([flag] if value is True else [flag, str(value)])
    ]


def _share(num_bytes: float, whole: int | None) -> float | None:
    """Return `num_bytes` as a fraction of `whole`, rounded up to a thousandth."""
    return math.ceil(1000 * num_bytes / whole) / 1000 if whole else None


def _environment(plan: Plan) -> dict[str, str]:
    """Return the variables that choose a server's GPUs, and keep its processes on loopback.

    They talk among themselves over sockets, by default on the machine's public address.
    """
    environment = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    if plan.device.startswith("cuda") and not has_flag(plan.options.engine_arg, *_MORE_GPUS):
        indexes = [int(device.id.partition(":")[2]) for device in plan.devices]
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")  # our numbers count within these
        chosen = (visible.split(",")[index] if visible else str(index) for index in indexes)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(chosen)
    return environment


def _lora_flags(name: str, adapter: Checkpoint) -> dict[str, object]:
    config = json.loads(Path(adapter.path, "adapter_config.json").read_bytes())
    rank = max([config.get("r") or 1, *(config.get("rank_pattern") or {}).values()])
    return {
        "--served-model-name": f"base-of-{name}",
        "--enable-lora": True,
        "--lora-modules": json.dumps({"name": name, "path": adapter.path}),
        "--max-lora-rank": next((size for size in _LORA_RANKS if size >= rank), _LORA_RANKS[-1]),
        "--tokenizer": adapter.path if adapter.has_tokenizer else None,
        "--generation-config": Path(adapter.path, "generation_config.json").exists() and adapter.path,
    }


def _memory_flags(plan: Plan) -> dict[str, object]:
    if not plan.devices or has_flag(plan.options.engine_arg, "--gpu-memory-utilization"):
        return {}  # a size in bytes would override that
    num_parts = plan.tensor_parallel * (plan.options.pipeline_parallel or 1)
    smallest = min(device.total_bytes or 0 for device in plan.devices)
    return {
        # It keeps a block for itself, and on a CPU a block has 128 tokens.
        "--kv-cache-memory-bytes": (plan.cache_bytes + plan.kv_bytes * 256 // plan.kv_tokens) // num_parts,
        # On a GPU it refuses to start unless this share is free, and by default wants all.
        "--gpu-memory-utilization": _share((plan.weights_bytes + plan.cache_bytes) / num_parts, smallest),
    }


class Vllm(ServerEngine):
    """This ServerEngine starts `vllm serve`, on a Unix socket."""

    module = "vllm"
    requirements = ("vllm>=0.32",)
    options = (*_OPTIONS, "adapter", "processor_kwargs", "max_frames", "pipeline_parallel")
    stages: ClassVar[Mapping[str, str]] = {
        r"Resolved architecture": "Starting vLLM's engine",
        r"Starting to load model|Loading \w+ checkpoint shards": "Loading weights",
        r"Dynamo bytecode|Compiling a graph|Warming up model": "Compiling and warming up",
        r"Capturing CUDA graphs": "Capturing CUDA graphs",
        r"init engine .* took|Starting vLLM (API )?server": "Starting the server",
    }
    _socket_name = "http"  # its key guards only some routes, so a port would be open to other users

    def command(self, launch: ServerLaunch) -> list[str]:
        plan, asked = launch._plan, launch._plan.options
        flags = {
            "--served-model-name": launch.name,
            "--uds": Path(launch.folder, str(self._socket_name)),
            "--dtype": plan.dtype if plan.devices else asked.dtype,
            "--quantization": {"8bit": "fp8", "4bit": "nvfp4_weight_only"}.get(asked.quantize or ""),
            "--max-model-len": asked.context
            or (-1 if plan.devices else None),  # -1: all that its cache holds
            "--max-num-seqs": plan.max_batch,
            "--max-num-batched-tokens": asked.max_step_tokens,
            "--tensor-parallel-size": plan.tensor_parallel > 1 and plan.tensor_parallel,
            "--pipeline-parallel-size": asked.pipeline_parallel,
            "--distributed-executor-backend": plan.uses_ray_executor and "ray",
            "--no-enable-prefix-caching": not asked.prefix_cache,
            "--trust-remote-code": asked.trust_remote_code,
            "--enable-prompt-tokens-details": True,
            "--disable-uvicorn-access-log": True,
            "--mm-processor-kwargs": json.dumps(asked.processor_kwargs) if asked.processor_kwargs else None,
            "--media-io-kwargs": plan.has_vision
            and json.dumps({"video": {"num_frames": asked.max_frames or DEFAULT_FRAMES}}),
            "--enable-auto-tool-choice": takes_tools(plan),
            **parser_flags(plan, "vllm"),
            **_memory_flags(plan),
        }
        if plan.adapter:
            flags |= _lora_flags(launch.name, plan.adapter)
        return [launch.python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", launch.path, *_flags(flags)]

    def environment(self, launch: ServerLaunch) -> dict[str, str]:
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_API_KEY": launch.api_key,
        }
        if launch._plan.uses_ray_executor:  # its parts must reach each other across the cluster's network
            del environment["VLLM_HOST_IP"]
            return environment | {
                "RAY_ADDRESS": str(launch._plan.options.ray),
                "RAY_USAGE_STATS_ENABLED": "0",
            }
        if launch._plan.device == "cpu":
            # Its CPU build is tuned for Intel's OpenMP, and would leave a core to its own front end.
            library = Path(launch.python).parents[1] / "lib" / "libiomp5.so"
            defaults = {"LD_PRELOAD": str(library)} if library.exists() else {}
            defaults["VLLM_CPU_NUM_OF_RESERVED_CPU"] = "0"
            if (num_parts := launch._plan.options.num_parts) > 1:  # or each would want a NUMA node of its own
                share = max(1, launch._plan.num_threads // num_parts)
                defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(share)}
            environment |= {name: value for name, value in defaults.items() if name not in os.environ}
        return environment | _environment(launch._plan)


class Sglang(ServerEngine):
    """This ServerEngine starts SGLang's server, on a loopback port."""

    module = "sglang"
    requirements = ("sglang>=1.0",)
    options = _OPTIONS
    stages: ClassVar[Mapping[str, str]] = {
        r"Load weight begin|Loading \w+ checkpoint shards": "Loading weights",
        r"Capture .* begin|Capturing batches": "Capturing CUDA graphs",
        r"max_total_num_tokens=": "Starting the server",
    }

    def command(self, launch: ServerLaunch) -> list[str]:
        plan, asked = launch._plan, launch._plan.options
        secrets = Path(launch.folder, "secrets.yaml")  # every user can read a command line
        secrets.write_text(json.dumps({"api-key": launch.api_key}))
        flags = {
            "--config": secrets,
            "--model-path": launch.path,
            "--served-model-name": launch.name.replace(":", "-"),  # a colon would name an adapter
            "--host": "127.0.0.1",
            "--port": launch.port,
            "--device": "cpu" if plan.device == "cpu" else None,
            "--dtype": plan.dtype,
            "--quantization": {"8bit": "fp8"}.get(asked.quantize or ""),
            "--context-length": plan.context,
            "--max-total-tokens": plan.kv_tokens,  # caps the share of the GPU that it would take
            "--max-mamba-cache-size": plan.state_bytes > 0 and SGLANG_STATES_PER_REQUEST * plan.max_batch,
            "--max-running-requests": plan.max_batch,
            "--chunked-prefill-size": asked.max_step_tokens,
            "--tp-size": plan.tensor_parallel > 1 and plan.tensor_parallel,
            "--disable-radix-cache": not plan.prefix_cache,
            "--trust-remote-code": asked.trust_remote_code,
            "--enable-metrics": True,
            "--enable-cache-report": True,
            "--log-level-http": "warning",
            **parser_flags(plan, "sglang"),
        }
        return [launch.python, "-P", "-m", "sglang.launch_server", *_flags(flags)]

    def environment(self, launch: ServerLaunch) -> dict[str, str]:
        return {"SGLANG_HOST_IP": "127.0.0.1"} | _environment(launch._plan)
