"""Wrap a llama.cpp model and its context, which batches many sequences over one pool of KV cells."""

import ctypes
import threading
from collections import deque
from contextlib import ExitStack
from typing import Any

import llama_cpp as lib
import numpy as np

from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.slot_cache import Slots
from workbench.engines.diagnosis import diagnose
from workbench.engines.runners.cores import Threads
from workbench.engines.runners.numpy_sampler import Row
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import LaunchError
from workbench.types.plan import Plan
from workbench.types.records import Progress

_DEBUG, _ERROR, _CONTINUED = 1, 4, 5  # ggml's log levels
_owner = threading.local()  # the library has one logger, and each model has a thread


@lib.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level not in (_DEBUG, _CONTINUED) and text.strip() and (native := getattr(_owner, "native", None)):
        native.log(text.decode(errors="replace").strip(), is_error=level == _ERROR)


class Native:
    """Native owns llama.cpp's model, context and batch. `close` frees them."""

    def __init__(self, plan: Plan, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._errors: deque[str] = deque(maxlen=8)
        _owner.native = self
        lib.llama_log_set(_log, None)
        lib.llama_backend_init()
        with ExitStack() as resources:
            self.model = self._load(plan)
            resources.callback(lib.llama_model_free, self.model)
            self._context = self._make_context(plan)
            resources.callback(lib.llama_free, self._context)
            self._batch = lib.llama_batch_ext_init(self._context)
            resources.callback(lib.llama_batch_ext_free, self._batch)
            self.close = resources.pop_all().close
        self._memory = lib.llama_get_memory(self._context)
        self._threads = Threads(plan.num_threads, lambda n: lib.llama_set_n_threads(self._context, n, n))
        self.has_memory = bool(self._memory)
        self._vocab_size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self.model))
        if lib.llama_model_is_recurrent(self.model) or lib.llama_model_is_hybrid(self.model):
            self.slots = Slots(plan.max_batch, self._trim)
        else:
            self.slots = Slots(plan.max_batch, self._trim, self._trim, self._copy, True, self._has_prefix)

    def log(self, line: str, *, is_error: bool) -> None:
        self._telemetry.log(line)
        if is_error:
            self._errors.append(line)

    def forward(self, chunks: list[Chunk]) -> list[Row]:
        """Return a row of logits for each of the chunks' logit positions, valid until the next call."""
        batch, rows = self._batch, {chunk: list[int]() for chunk in chunks}
        self._threads.adjust()
        lib.llama_batch_ext_clear(batch)
        # In slot order, recurrent models split the batch least.
        for chunk in sorted(chunks, key=lambda chunk: chunk.block_table):
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                row = lib.llama_batch_ext_add_token(batch, chunk.block_table[0], token_id)
                lib.llama_batch_ext_set_pos(batch, row, ctypes.byref(lib.llama_pos(position)))
                if position in chunk.logit_positions:
                    lib.llama_batch_ext_set_output_logits(batch, row, True)
                    rows[chunk].append(row)
        self._errors.clear()
        if status := lib.llama_process(self._context, lib.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise RuntimeError(f"llama.cpp returned {status}: {self._cause}")
        pointers = (lib.llama_get_logits_ith(self._context, row) for chunk in chunks for row in rows[chunk])
        return [np.ctypeslib.as_array(pointer, (self._vocab_size,)) for pointer in pointers]

    @property
    def _cause(self) -> str:
        return self._errors[0].rstrip(".") if self._errors else "it gave no reason"

    def _load(self, plan: Plan) -> Any:
        def report(share: float, _: object) -> bool:
            self._telemetry.advance(Progress("Loading weights", int(100 * share), 100))
            return True

        settings = lib.llama_model_default_params()
        settings.progress_callback = lib.llama_progress_callback(report)
        settings.load_mode = lib.LLAMA_LOAD_MODE_NONE  # mapped weights would change with their file
        settings.n_gpu_layers = -1 if plan.gpu_layers is None else plan.gpu_layers
        settings.split_mode = lib.LLAMA_SPLIT_MODE_NONE
        settings.main_gpu = -1 if plan.device == "cpu" else int(plan.device.partition(":")[2] or 0)
        if len(plan.devices) > 1:  # in equal shares, as the plan has counted them
            chosen = {int(device.id.partition(":")[2]) for device in plan.devices}
            shares = [index in chosen for index in range(lib.llama_max_devices())]
            settings.split_mode = lib.LLAMA_SPLIT_MODE_LAYER
            settings.tensor_split = (ctypes.c_float * len(shares))(*shares)
        if model := lib.llama_model_load_from_file(plan.checkpoint.path.encode(), settings):
            return model
        remedy = "Download the file again, or: %llm install llama.cpp --upgrade"
        raise diagnose(
            LaunchError, "llama.cpp cannot load the file", [f"error: {self._cause}"], plan.engine, remedy
        )

    def _make_context(self, plan: Plan) -> Any:
        self._telemetry.advance(Progress("Making the KV cache"))
        settings = lib.llama_context_default_params()
        settings.n_ctx = max(plan.kv_tokens, plan.max_batch)  # or it aborts the process
        settings.n_seq_max = plan.max_batch
        settings.n_batch = max(plan.max_step_tokens, plan.max_batch)
        settings.n_ubatch = min(settings.n_batch, settings.n_ubatch)
        settings.n_threads = settings.n_threads_batch = plan.num_threads
        settings.kv_unified = True  # without it, copying part of a sequence aborts the process
        settings.swa_full = True  # the window's layers get as many cells as our budget counts on
        if context := lib.llama_init_from_model(self.model, settings):
            return context
        raise LaunchError(
            f"llama.cpp cannot make a context ({self._cause}).", "Lower --kv-tokens or --max-batch."
        )

    def _trim(self, slot: int, num_tokens: int = 0) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, num_tokens or -1, -1):
            raise RuntimeError("llama.cpp cannot shorten this model's cache")

    def _has_prefix(self, slot: int, num_tokens: int) -> bool:
        """Return whether a slot still has the KV that continuing after `num_tokens` needs.

        llama.cpp may at any time overwrite cells that have left their sequence's sliding window.
        """
        first_needed = max(0, num_tokens - (lib.llama_model_n_swa(self.model) or num_tokens))
        return bool(0 <= lib.llama_memory_seq_pos_min(self._memory, slot) <= first_needed)

    def _copy(self, source: int, target: int, num_tokens: int) -> None:
        lib.llama_memory_seq_cp(self._memory, source, target, 0, num_tokens)
