"""Launch, chat with, watch and serve open language models from a notebook.

Start with `launch`, which returns a `Model`. In IPython, `%load_ext workbench` adds the `%llm` magic. The
public names are those in `__all__`; the modules below this package are private.

Example:
    >>> model = workbench.launch("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> print(model.ask("Name three rivers."))
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from workbench.api.commands.attach import attach
    from workbench.api.commands.cache import cache
    from workbench.api.commands.check import CheckReport, check
    from workbench.api.commands.compare import compare
    from workbench.api.commands.doctor import doctor
    from workbench.api.commands.install import install
    from workbench.api.commands.launch import launch
    from workbench.api.commands.plan import LaunchPlan, plan
    from workbench.api.commands.suggest import suggest
    from workbench.api.inputs.steering import Steering
    from workbench.api.model import Model
    from workbench.api.records.report import Report
    from workbench.api.reply import Reply
    from workbench.api.running import get, models
    from workbench.api.stream import Stream
    from workbench.api.tasks.table.job import MapJob
    from workbench.benchmarking.bench import bench
    from workbench.benchmarking.result import Benchmark
    from workbench.engines.external.server_engine import ServerEngine, ServerLaunch
    from workbench.evaluation.evaluate import evaluate
    from workbench.evaluation.result import Evaluation
    from workbench.kernel_ext.control import control_panel
    from workbench.server.endpoint import Endpoint
    from workbench.server.serving import serve
    from workbench.types.errors import WorkbenchError
    from workbench.widgets.chat import chat
    from workbench.widgets.dashboard.panel import dashboard
    from workbench.widgets.inspector import inspect

if sys.platform == "win32":
    raise ImportError(
        "Workbench needs Linux or macOS. On Windows, run Jupyter in WSL 2 and install it there."
    )

__version__ = "0.1.0"
__all__ = [
    "Benchmark",
    "CheckReport",
    "Endpoint",
    "Evaluation",
    "LaunchPlan",
    "MapJob",
    "Model",
    "Reply",
    "Report",
    "ServerEngine",
    "ServerLaunch",
    "Steering",
    "Stream",
    "WorkbenchError",
    "attach",
    "bench",
    "cache",
    "chat",
    "check",
    "compare",
    "control_panel",
    "dashboard",
    "doctor",
    "evaluate",
    "get",
    "inspect",
    "install",
    "launch",
    "models",
    "plan",
    "serve",
    "suggest",
]

# Loaded on first use, so that %load_ext is instant and a worker imports no front end.
_HOMES = {
    "Benchmark": "benchmarking.result",
    "CheckReport": "api.commands.check",
    "Endpoint": "server.endpoint",
    "Evaluation": "evaluation.result",
    "LaunchPlan": "api.commands.plan",
    "MapJob": "api.tasks.table.job",
    "Model": "api.model",
    "Reply": "api.reply",
    "Report": "api.records.report",
    "ServerEngine": "engines.external.server_engine",
    "ServerLaunch": "engines.external.server_engine",
    "Steering": "api.inputs.steering",
    "Stream": "api.stream",
    "WorkbenchError": "types.errors",
    "attach": "api.commands.attach",
    "bench": "benchmarking.bench",
    "cache": "api.commands.cache",
    "chat": "widgets.chat",
    "check": "api.commands.check",
    "compare": "api.commands.compare",
    "control_panel": "kernel_ext.control",
    "dashboard": "widgets.dashboard.panel",
    "doctor": "api.commands.doctor",
    "evaluate": "evaluation.evaluate",
    "get": "api.running",
    "inspect": "widgets.inspector",
    "install": "api.commands.install",
    "launch": "api.commands.launch",
    "models": "api.running",
    "plan": "api.commands.plan",
    "serve": "server.serving",
    "suggest": "api.commands.suggest",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Register the `%llm` magic. IPython calls this for `%load_ext workbench`."""
    from workbench.kernel_ext import extension

    extension.load(shell)


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Remove the `%llm` magic. Models and the endpoint keep running."""
    from workbench.kernel_ext import extension

    extension.unload(shell)
