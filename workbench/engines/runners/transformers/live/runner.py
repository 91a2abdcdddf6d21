"""Run a live model with the transformers runner. Its weights are neither copied nor tuned."""

import threading
import traceback
from contextlib import suppress
from typing import Literal, get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.runner import Chunk
from workbench.engines.batching.slot_cache import SlotCache, Slots
from workbench.engines.diagnosis import diagnose
from workbench.engines.runners import parity
from workbench.engines.runners.cores import Threads
from workbench.engines.runners.info import describe
from workbench.engines.runners.kernels.cpu.pool import ThreadPool
from workbench.engines.runners.lora import read_lora
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.transformers.fast_paths.choice import FastPaths
from workbench.engines.runners.transformers.forward import Forward, NativeForward, PagedForward
from workbench.engines.runners.transformers.hooks import Hooks
from workbench.engines.runners.transformers.layers.long_rope import LongRope, long_rope_threshold
from workbench.engines.runners.transformers.live.monitor import Monitor, patiently
from workbench.engines.runners.transformers.live.serial_forward import SerialForward
from workbench.engines.runners.transformers.live.unpacked_linear import use_kernels
from workbench.engines.runners.transformers.loading.caches import cache_facts, choose_cache, paged_forward
from workbench.engines.runners.transformers.loading.reference import Reference
from workbench.engines.runners.transformers.runner import TransformersRunner, empty_device_cache
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import EngineError, Failure, InputError, WorkbenchError
from workbench.types.internals import LOGITS, Adapter
from workbench.types.live_model import LiveModel
from workbench.types.options import DType
from workbench.types.plan import BLOCK_TOKENS, Plan

_ONE_AT_A_TIME = "It runs one request at a time, as generate() does, and reuses no prefix"

_Mode = Literal["paged", "native", "native by token", "serial"]


class SharedWeightsRunner(TransformersRunner):
    """This Runner shares the notebook's weights, and follows every change to the object.

    It batches on a module view. Under user code, or if no view passes the parity check, it runs the object
    itself, one request at a time.
    """

    def __init__(
        self, live_model: LiveModel, plan: Plan, telemetry: Telemetry, pool: ThreadPool | None
    ) -> None:
        self._pool, self._has_kernel_attention = pool, False
        self.forward, self.threads = self._compute, Threads(1, torch.set_num_threads)
        self._live_model, self._plan, self._telemetry = live_model, plan, telemetry
        self._forward: Forward | None = None
        self._mode: _Mode = "serial"
        self._mode_notes: list[str] = []
        self._cache_facts = cache_facts(None)
        self._kv_bytes = plan.kv_bytes
        self._chosen_for: str | None = None  # the modules' fingerprint when the mode was chosen
        self._failure: Failure | None = None  # why the object cannot run as it is
        self._info_lock = threading.Lock()
        self._described: object = None
        self._monitor = Monitor(live_model)
        try:
            self._reading, _ = self._monitor.check(thoroughly=True)
            self._user_code = self._reading.user_code
            self._choose_mode()
            self.refresh_info()
        except BaseException:
            self._monitor.close()
            raise
        self._monitor.end_step()
        live_model.refresh_fingerprint, live_model.refresh_info = (
            self._refresh_fingerprint,
            self._refresh_card,
        )

    def have_weights_changed(self, *, thoroughly: bool) -> bool:
        before, had_failed, self._failure = self._reading, self._failure is not None, None
        try:
            self._reading, has_new_stamp = self._monitor.check(thoroughly=thoroughly)
            has_moved = self._follow_placement()
        except Exception as error:
            self._failure = self._explain(error)
            return False
        now = self._reading
        self._user_code = now.user_code
        if had_failed or has_moved or bool(now.user_code) != bool(before.user_code):
            return True
        if self.is_serial:  # a request goes on through a change, as it would in generate()
            return thoroughly and now.modules != self._chosen_for
        return has_new_stamp or now != before or self._chosen_for is None

    def adapt(self) -> None:
        try:
            if self._reading.modules != self._chosen_for:
                self._choose_mode()
            self._refresh_card(look_for_code=False)
        except Exception as error:
            self._failure = self._explain(error)

    def have_weights_changed_within_step(self) -> bool:
        has_changed = not (self.is_serial or self._failure) and self._monitor.has_changed_since_check
        self._monitor.end_step()
        return has_changed

    def free_kv_cache(self) -> None:
        forward, self._forward = self._forward, None
        if isinstance(forward, SerialForward):
            forward.close()
        had_forward = forward is not None
        del forward
        if had_forward:
            empty_device_cache(self._plan.device)

    def refresh_info(self) -> None:
        with self._info_lock:
            text = patiently(self._monitor.text.current)
            notes, facts = self._mode_notes, self._cache_facts
            if self._user_code:
                notes = [f"{_ONE_AT_A_TIME}, because of code of yours: {self._user_code.what}."]
                facts = cache_facts(None)
            if (text, notes, facts, self._plan, self._kv_bytes) == self._described:
                return
            self._monitor.check_soon()  # so that no result is filed under the former fingerprint
            info = describe(
                self._plan,
                text.tokenizer,
                notes,
                generation=text.generation,
                weights_bytes=patiently(lambda: sum(p.nbytes for p in self._live_model.base.parameters())),
                kv_bytes=self._kv_bytes,
                **facts,
            )
            self.info = self._live_model.info = info
            self.tokenizer = text.tokenizer  # last, since a new one tells other threads to read the rest
            self._described = (text, notes, facts, self._plan, self._kv_bytes)

    def load_adapter(self, adapter: Adapter) -> object:
        return Hooks(self._live_model.base).prepare(read_lora(adapter))

    def close(self) -> None:
        self._monitor.close()
        self.free_kv_cache()
        super().close()

    def _refresh_fingerprint(self) -> None:
        self._monitor.refresh()
        self._refresh_card()

    def _refresh_card(self, *, look_for_code: bool = True) -> None:
        if look_for_code:
            self._user_code = self._monitor.find_user_code()
        with suppress(WorkbenchError):  # the next request reports a setting that cannot be followed
            self.refresh_info()

    def _choose_mode(self) -> None:
        """Choose the fastest way of running the object that gives its own logits."""
        notes: list[str] = []
        self._chosen_for = None
        self.recompute_beyond = long_rope_threshold(self._live_model.base)
        forward, cache = (None, None) if self._reading.user_code else self._try_batching(notes)
        self._choose_sampler(notes)
        num_blocks = self._plan.kv_tokens // BLOCK_TOKENS
        if cache is None:
            self._mode, cache = (
                "serial",
                SlotCache(num_blocks, BLOCK_TOKENS, Slots(1, self._drop, reuses=False)),
            )
        elif isinstance(forward, NativeForward):
            self._mode = "native" if forward.takes_chunks else "native by token"
            cache = SlotCache(num_blocks, BLOCK_TOKENS, Slots(self._plan.max_batch, self._drop))
        else:
            self._mode = "paged"
        self.cache, self.is_serial, self._mode_notes = cache, self._mode == "serial", notes
        self._cache_facts = patiently(lambda: cache_facts(forward, self._live_model.base))
        # A check that an optimizer's step ran into has shown nothing.
        if self._reading.user_code or self._mode == "paged" or not self._monitor.has_changed_since_check:
            self._chosen_for = self._reading.modules

    def _choose_sampler(self, notes: list[str]) -> None:
        """Decide anew, since the object may have moved to a GPU."""
        is_wanted = self._plan.tune and self._plan.device != "cpu"
        plan = replace(self._plan, fast_paths=("device-sampler",) if is_wanted else ())
        self.samples_on_device = FastPaths(plan, self._telemetry, notes).check_sampler(
            self._live_model.base.device
        )

    def _try_batching(self, notes: list[str]) -> tuple[Forward | None, KVCache | None]:
        plan, view = self._plan, self._monitor.module_view()
        pool = self._pool if (plan.device, plan.dtype) == ("cpu", "float32") else None
        token_ids = parity.token_ids(patiently(self._monitor.text.current).tokenizer)
        with torch.inference_mode():
            reference = Reference(view, token_ids, plan.precision)
            if not reference.is_finite:
                raise not_finite()
            try:
                forward, cache, self._kv_bytes = choose_cache(
                    view, plan, reference, LongRope(view), notes, pool
                )
            except ValueError as error:
                notes[:] = [f"{_ONE_AT_A_TIME}, because in a batch {error}."]
                return None, None
        self._has_kernel_attention = isinstance(forward, PagedForward) and bool(forward.pool)
        return forward, cache

    def _compute(self, chunks: list[Chunk]) -> Tensor:
        if self._failure:
            raise self._failure.error()
        self._forward = self._forward or self._build()
        if isinstance(self._forward, SerialForward):
            if any(chunk.sequence.has_interventions and not _wants_only_logits(chunk) for chunk in chunks):
                raise InputError(
                    "Under code of yours, a request cannot be captured, steered or adapted.",
                    "Remove the hooks.",
                )
            user_code = self._reading.user_code
            self._forward.depth = user_code.depth if user_code else -1
        return self._forward(chunks)

    def _build(self) -> Forward:
        if self._mode == "serial":
            return SerialForward(self._live_model)
        view = self._monitor.module_view()
        if self._pool:
            use_kernels(view, self._pool)
        if self._mode == "paged":
            return paged_forward(
                view, self._plan, LongRope(view), self._pool if self._has_kernel_attention else None
            )
        return NativeForward(view, LongRope(view), takes_chunks=self._mode == "native")

    def _drop(self, slot: int) -> None:
        if isinstance(self._forward, NativeForward | SerialForward):
            self._forward.drop(slot)

    def _follow_placement(self) -> bool:
        """Take up another device or dtype, as after a trainer has moved the model. Return whether it has."""
        model, plan = self._live_model.base, self._plan
        device, dtype = str(model.device).replace("mps:0", "mps"), str(model.dtype).removeprefix("torch.")
        if (device, dtype) == (plan.device, plan.dtype):
            return False
        if dtype not in get_args(DType) or not device.startswith(("cpu", "cuda", "mps")):
            raise EngineError(
                f"The model is now in {dtype} on {device}, where it cannot be served.",
                f"Move it back: model.to({plan.device!r}, torch.{plan.dtype})",
            )
        self._plan = replace(plan, device=device, dtype=dtype, devices=())
        self._chosen_for = None
        return True

    def _explain(self, error: Exception) -> Failure:
        if not isinstance(error, WorkbenchError):
            self._telemetry.log(traceback.format_exc())
            error = diagnose(EngineError, "The model fails as it is now", error, self._plan.engine)
        return Failure.of(error)


def _wants_only_logits(chunk: Chunk) -> bool:
    sequence = chunk.sequence
    return bool(sequence.capture and sequence.capture.asked.points == (LOGITS,)) and not (
        sequence.steering or sequence.adapter
    )
