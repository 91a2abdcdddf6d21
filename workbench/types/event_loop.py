"""Run a coroutine on an event loop of our own, whatever the notebook has done to asyncio."""

import asyncio
from _asyncio import Task
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_on_own_loop(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Do what `asyncio.run` does. nest_asyncio replaces that function, and the class of tasks."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.get_loop().set_task_factory(lambda loop, work, **options: Task(work, loop=loop, **options))
        return runner.run(coroutine)
