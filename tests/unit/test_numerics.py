"""What a user is told to try when the numerics are broken."""

from msgspec.structs import replace

from tests.support.plans import GB, THREE_B
from workbench.engines.specs.built_in import VLLM
from workbench.engines.supervisor.numerics import with_remedies
from workbench.planning.sizing import sizes
from workbench.types.errors import Failure
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Device, Hardware


def test_remedies_name_dtype_kernel_version_and_all_reduce():
    machine = Hardware(Device("cpu", GB), 8, (Device("cuda:0", 15 * GB), Device("cuda:1", 15 * GB)))
    metadata, log = (
        replace(THREE_B, quantization="awq", stored_bytes=2 * GB),
        ["INFO Using MarlinLinearKernel for AWQ"],
    )
    messages = []
    for count in (1, 2):
        plan = sizes.make_plan(
            Checkpoint("m", "m"), metadata, machine, LaunchOptions(tensor_parallel=count), VLLM
        )
        messages.append(
            with_remedies(Failure("NumericsError", "NaN."), replace(plan, version="0.32.0"), log).message
        )
    assert all("(vllm 0.32.0 in float16, awq weights on MarlinLinearKernel)" in text for text in messages)
    assert ["--disable-custom-all-reduce" in text for text in messages] == [False, True]
