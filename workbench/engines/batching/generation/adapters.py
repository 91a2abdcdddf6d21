"""Hold the LoRAs that requests have named."""

import threading
from pathlib import Path

from workbench.engines.batching.runner import Runner
from workbench.types.errors import InputError
from workbench.types.internals import Adapter


class LoadedAdapters:
    """LoadedAdapters loads each adapter once. A new engine has none, and so loads them again."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._loading = runner, threading.Lock()
        self._by_file: dict[str, object] = {}

    def __contains__(self, adapter: Adapter) -> bool:
        return adapter.file in self._by_file

    def get(self, adapter: Adapter) -> object:
        if (loaded := self._by_file.get(adapter.file)) is not None:
            return loaded
        with self._loading:
            if adapter not in self:
                self.drop_stopped()
                if adapter.template not in (None, self._runner.tokenizer.template):
                    raise InputError("It was saved with another chat template.", option="with_adapter")
                if adapter.end_token and self._runner.tokenizer.find(adapter.end_token) is None:
                    raise InputError(
                        f"Its end token, {adapter.end_token}, is none of the model's.", option="with_adapter"
                    )
                self._by_file[adapter.file] = self._runner.load_adapter(adapter)
            return self._by_file[adapter.file]

    def drop_stopped(self) -> None:
        for file in list(self._by_file):
            if not Path(file).exists():
                self._by_file.pop(file, None)
