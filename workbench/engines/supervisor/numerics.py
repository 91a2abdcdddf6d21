"""Suggest what to try when a model's output is numerically broken."""

import re

from msgspec.structs import replace

from workbench.engines import registry
from workbench.engines.external.dialects import DIALECTS
from workbench.types.errors import Failure
from workbench.types.plan import Plan, RemoteModel

_KERNEL = re.compile(r"\b(?:Using|Selected) (\w+Kernel) for")  # in vLLM's log


def with_remedies(failure: Failure, plan: Plan, log: list[str]) -> Failure:
    """Return the failure with the engine's setup added to its cause, and with remedies that suit it."""
    cause, remedies = _for_server(plan.remote) if plan.remote else _for_plan(plan, log)
    remedy = f"Try {'; or '.join(remedies)}. {failure.remedy}".strip()
    return replace(failure, cause=f"{failure.cause.removesuffix('.')} ({cause}).", remedy=remedy)


def _for_plan(plan: Plan, log: list[str]) -> tuple[str, list[str]]:
    setting, remedies = f"{plan.engine} {plan.version or ''}".strip(), []
    if plan.live_model:
        wider = ["a wider dtype, as by model.float()"] if plan.dtype != "float32" else []
        return f"{setting} in {plan.dtype}", ["weights from before the training diverged, if it did", *wider]
    if plan.devices and not plan.checkpoint.is_gguf:
        setting += f" in {plan.dtype}"
        if plan.dtype == "float16":
            remedies.append("--dtype bfloat16 or float32")
        elif plan.dtype != "float32":
            remedies.append("--dtype float32")
    if plan.quantization not in (None, "F32", "F16", "BF16"):
        kernel = next((found[1] for found in map(_KERNEL.search, log) if found), None)
        setting += f", {plan.quantization} weights" + (f" on {kernel}" if kernel else "")
        remedies.append("weights in another quantization or in none, which take another kernel")
    elif plan.adapter:
        remedies.append("a fresh copy of the weights and the adapter")
    else:
        remedies.append("a fresh copy of the weights")
    if len(plan.devices) > 1 and (flag := registry.find(plan.engine).plain_all_reduce_flag):
        remedies.append(f"--engine-arg={flag}")
    how = f" (%llm install {plan.engine} --upgrade)" if plan.version else ""
    return setting, [*remedies, f"another version of the engine{how}"]


def _for_server(remote: RemoteModel) -> tuple[str, list[str]]:
    """Return the setup and the remedies for an attached server, whose dtype and GPUs are unknown."""
    remedies = [
        "starting the server with a wider dtype than float16",
        "weights in another quantization, which take another kernel",
        "another version of the server",
    ]
    if flag := DIALECTS[remote.dialect].plain_all_reduce_flag:
        remedies.append(f"{flag}, if it runs on several GPUs")
    return f"{DIALECTS[remote.dialect].title} {remote.version or ''}".strip(), remedies
