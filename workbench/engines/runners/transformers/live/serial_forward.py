"""Run the live model itself, one request at a time, with the calls that `generate` would make."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from workbench.engines.batching.runner import Chunk
from workbench.engines.runners.transformers.forward import cache_name
from workbench.engines.runners.transformers.live.eval_mode import EvalMode
from workbench.types.live_model import LiveModel

_stance_lock = threading.Lock()  # the compiler's stance is the whole process's


class SerialForward:
    """This Forward holds one sequence's cache. Its scheduler gives it a whole prompt, then single tokens."""

    def __init__(self, live_model: LiveModel) -> None:
        self.depth = -1  # of the wrapper to call
        self._live_model, self._eval_mode = live_model, EvalMode()
        self._cache: Any = None

    def drop(self, slot: int) -> None:
        self._cache = None

    def close(self) -> None:
        self._cache = None
        self._eval_mode.close()

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        [chunk], wrappers = chunks, self._live_model.wrappers
        modules = list(wrappers[0].modules())
        num_logits = max(1, len(chunk.logit_positions))
        with (
            torch.inference_mode(False),  # or a tensor that a hook keeps could never be used for training
            torch.no_grad(),
            self._eval_mode.of(modules),
            _eagerly(modules),
            _without_autocast_cache(modules),
        ):
            inputs = self._inputs(wrappers[-1], chunk, num_logits)
            output = wrappers[self.depth](**inputs, return_dict=True)
        if (cache := getattr(output, cache_name(wrappers[-1]), None)) is not None:
            self._cache = cache
        logits: Tensor = output.logits[0, -num_logits:][: len(chunk.logit_positions)]
        return logits.clone()  # the sampler overwrites them, and a hook may have kept them

    def _inputs(self, model: Any, chunk: Chunk, num_logits: int) -> dict[str, Any]:
        use_cache = self._live_model.generation_config.use_cache is not False
        if not (chunk.start and use_cache):
            has_default = use_cache and model._supports_default_dynamic_cache()
            config = model.config.get_text_config(decoder=True)
            self._cache = DynamicCache(config=config) if has_default else None
        optional = {
            "position_ids": torch.arange(chunk.end, device=model.device)[None],
            "logits_to_keep": num_logits,
        }
        accepted = inspect.signature(model.forward).parameters
        prepare = partial(
            model.prepare_inputs_for_generation,
            torch.tensor([chunk.sequence.token_ids[: chunk.end]], device=model.device),
            is_first_iteration=not chunk.start,
            use_cache=use_cache,
            **{name: value for name, value in optional.items() if name in accepted},
        )
        name, is_continued = cache_name(model), bool(chunk.start) and self._cache is not None
        inputs: dict[str, Any] = prepare(
            next_sequence_length=chunk.num_tokens if is_continued else None, **{name: self._cache}
        )
        # At LongRoPE's threshold the model drops its cache, and older versions forget to start over.
        if is_continued and inputs.get(name) is None:
            inputs = prepare()
        return inputs


class _NoCaching(TorchFunctionMode):
    """This mode turns autocast's cache off before each operation, since entering autocast turns it on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.autocast_increment_nesting() > 2:  # within the wrapper's autocast, whose end restores it
            torch.set_autocast_cache_enabled(False)
        torch.autocast_decrement_nesting()
        return func(*args, **(kwargs or {}))


@contextmanager
def _without_autocast_cache(modules: list[nn.Module]) -> Iterator[None]:
    """Keep a wrapper's autocast from its cache of cast weights, which all threads share.

    A trainer would find our casts there, even after its optimizer has changed the weights.
    """
    if not any("forward" in vars(module) for module in modules):
        yield
        return
    torch.autocast_increment_nesting()  # the outermost autocast clears the cache when it ends
    try:
        with _NoCaching():
            yield
    finally:
        torch.autocast_decrement_nesting()


@contextmanager
def _eagerly(modules: list[nn.Module]) -> Iterator[None]:
    """Bypass compiled code, which may have the training mode built in."""
    if any(
        state.get("_compiled_call_impl") or hasattr(state.get("forward"), "_torchdynamo_orig_callable")
        for state in map(vars, modules)
    ):
        with _stance_lock, torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield
