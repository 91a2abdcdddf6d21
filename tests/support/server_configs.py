"""This program gives command lines to vLLM's or SGLang's own parser and config checks, on a made-up GPU.

It runs in the server's interpreter, so it imports nothing of ours. It reads a JSON file of cases, each
with `arguments` and the card's `name`, `capability` and `total_bytes`, and writes each one's error, or null.
"""

import json
import sys
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

card = SimpleNamespace()


class Kernels:
    """This importer stands in for the packages of GPU kernels, which need the driver."""

    def find_spec(self, name, *_):
        is_kernels = name.startswith(("vllm._C", "vllm.vllm_flash_attn", "sgl_kernel", "sgl_fa"))
        return ModuleSpec(name, self, is_package=True) if is_kernels else None

    def create_module(self, _spec):
        return mock.MagicMock()

    def exec_module(self, _module):
        pass


def fake_cuda():
    sys.meta_path.insert(0, Kernels())

    def properties(*_):
        major, minor = divmod(card.capability, 10)
        sizes = {"total_memory": card.total_bytes, "multi_processor_count": 40}
        return SimpleNamespace(name=card.name, major=major, minor=minor, **sizes)

    torch.cuda.get_device_properties = properties
    torch.cuda.get_device_capability = lambda *_: divmod(card.capability, 10)
    torch.cuda.get_device_name = lambda *_: card.name
    torch.cuda.device_count = lambda: 2
    torch.cuda.mem_get_info = lambda *_: (card.total_bytes, card.total_bytes)


@cache
def vllm_parser():
    for name in ("fp8", "block_fp8"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda capability: capability >= 90)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        get_device_capability = classmethod(
            lambda *_, **__: vllm.platforms.interface.DeviceCapability(*divmod(card.capability, 10))
        )
        device_count = classmethod(lambda _: 2)
        import_kernels = classmethod(lambda _: None)

    vllm.platforms.current_platform = vllm.platforms._current_platform = Platform()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    registry._run_in_subprocess = lambda inspect: inspect()  # which would have no GPU
    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def check_vllm(arguments):
    parsed = vllm_parser().parse_args(arguments)
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.cli_args import validate_api_server_args
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    parsed.model = parsed.model_tag
    ServeSubcommand().validate(parsed)
    validate_api_server_args(parsed)
    config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
    current_platform.check_if_supports_dtype(config.model_config.dtype)


def check_sglang(arguments):
    torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
    from sglang.srt.server_args import prepare_server_args

    parsed = prepare_server_args(arguments)
    parsed.resolve_once()
    parsed.check_server_args()


def error_of(check, case):
    vars(card).update(case)
    try:
        check(case["arguments"])
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    server, path = sys.argv[1], Path(sys.argv[2])
    fake_cuda()
    check = {"vllm": check_vllm, "sglang": check_sglang}[server]
    path.write_text(json.dumps([error_of(check, case) for case in json.loads(path.read_text())]))
