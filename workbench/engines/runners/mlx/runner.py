"""The MLX runner serves a model of mlx-lm under our scheduler."""

import gc
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache
from mlx_lm.utils import _get_classes, load_config, load_model, maybe_set_recommended_wired_limit
from msgspec.structs import replace

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.runner import Chunk, Outcome, Runner
from workbench.engines.batching.slot_cache import SlotCache
from workbench.engines.diagnosis import diagnose, is_out_of_memory
from workbench.engines.rpc.messages import PROTOCOL_VERSION
from workbench.engines.runners import parity
from workbench.engines.runners.info import describe, slot_notes
from workbench.engines.runners.library_defaults import load_generation
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.mlx.forward import Forward
from workbench.engines.runners.mlx.pipeline import Eager, Followers, LeadingForward, follow_calls
from workbench.engines.runners.numpy_sampler import sample_outcomes
from workbench.engines.runners.sampling import not_finite
from workbench.engines.runners.tensor_names import unwrapped
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.errors import LaunchError, innermost
from workbench.types.plan import BLOCK_TOKENS, Plan
from workbench.types.records import Progress

_GROUP_SIZES = (64, 32)
_STEPS_BETWEEN_CLEARS = 256
_CACHE_BYTES = 2**29  # of freed buffers, within the plan's working memory


class MlxRunner(Runner):
    """This Runner computes logits with mlx-lm, in one slot per sequence, and samples with NumPy."""

    def __init__(
        self, plan: Plan, telemetry: Telemetry, *, group: Any = None, followers: Followers | None = None
    ) -> None:
        """Load the model. In a pipeline every rank has the `group`, and rank 0 also has its `followers`."""
        telemetry.log(f"mlx {version('mlx')}, mlx-lm {version('mlx-lm')}")
        self._device = mx.cpu if plan.device == "cpu" else mx.gpu
        self._num_steps = 0
        with mx.stream(self._device):
            model, config = _load_model(plan, telemetry, group)
            plan = _within_window(plan, model, config)
            generation = load_generation(plan.checkpoint.path)
            self.tokenizer: Tokenizer = LibraryTokenizer.load(
                plan.checkpoint.path,
                vocab_size=model(mx.array([[0]])).shape[-1],
                end_ids=generation.end_ids,
                with_code=plan.options.trust_remote_code,
            )
            notes: list[str] = []
            telemetry.advance(Progress("Checking the model"))
            is_batched = _can_batch(model, parity.token_ids(self.tokenizer), plan.dtype, notes)
        # Or macOS pages the weights out, and reads them back in every step.
        self._old_wired_limit = None if plan.device == "cpu" else maybe_set_recommended_wired_limit()
        self._old_cache_limit = mx.set_cache_limit(_CACHE_BYTES)
        self._forward = (
            LeadingForward(model, followers, batched=is_batched)
            if followers
            else Forward(model, batched=is_batched)
        )
        slots = self._forward.slots(plan.max_batch)
        self.cache: KVCache = SlotCache(plan.kv_tokens // BLOCK_TOKENS, BLOCK_TOKENS, slots)
        notes += slot_notes(slots)
        if group:
            notes.append(f"Its layers are on {plan.options.hosts}. The sizes are this host's.")
        self.info = describe(
            plan,
            self.tokenizer,
            notes,
            generation=generation,
            weights_bytes=sum(array.nbytes for array in dict(tree_flatten(model.parameters())).values()),
            kv_bytes=plan.kv_bytes,
            cache="slots" if is_batched else "native",
        )

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        with mx.stream(self._device):
            results = sample_outcomes(map(np.asarray, self._forward(chunks)), chunks)
        # MLX keeps a freed buffer for the same size, which a prompt or a growing cache never asks for again.
        self._num_steps += 1
        if self._num_steps % _STEPS_BETWEEN_CLEARS == 0 or any(
            chunk.num_tokens > BLOCK_TOKENS for chunk in chunks
        ):
            mx.clear_cache()
        return results

    def follow(self, calls: Iterable[bytes]) -> None:
        """Repeat rank 0's calls, as another rank of a pipeline."""
        with mx.stream(self._device):
            for call in calls:
                follow_calls(self._forward, call)

    def close(self) -> None:
        del self._forward, self.cache
        gc.collect()
        mx.clear_cache()
        mx.set_cache_limit(self._old_cache_limit)
        if self._old_wired_limit is not None:
            mx.set_wired_limit(self._old_wired_limit)


def load(plan: Plan, telemetry: Telemetry) -> MlxRunner:
    """Load the plan's model, here alone or as the first rank of a pipeline."""
    if not plan.options.hosts:
        return MlxRunner(plan, telemetry)
    telemetry.advance(Progress("Waiting for the other hosts"))
    followers = Followers(plan, PROTOCOL_VERSION, telemetry.log)
    return MlxRunner(plan, telemetry, group=followers.group, followers=followers)


def _load_model(plan: Plan, telemetry: Telemetry, group: Any) -> tuple[Any, dict[str, Any]]:
    try:
        folder = Path(plan.checkpoint.path)
        compatible = _with_legacy_keys(load_config(folder))
        model, config = load_model(
            folder,
            lazy=True,
            model_config=compatible,
            get_model_classes=_classes,
            trust_remote_code=plan.options.trust_remote_code,
        )
    except (ValueError, TypeError, LookupError, FileNotFoundError) as error:
        remedy = "Try --engine transformers, or upgrade: %llm install mlx --upgrade"
        raise diagnose(LaunchError, "mlx-lm cannot load this model", error, plan.engine, remedy) from None
    if group:
        if not hasattr(getattr(model, "model", None), "pipeline"):
            raise LaunchError(
                f"mlx-lm cannot divide a {config.get('model_type')} model into a pipeline.",
                "It can for Qwen2, Qwen3-MoE, DeepSeek and GLM-4-MoE, among others.",
            )
        model.model.pipeline(group)  # the other ranks' layers are never read
    may_cast = getattr(model, "cast_predicate", lambda _path: True)  # some tensors must stay in float32

    def cast(path: str, array: mx.array) -> mx.array:
        is_float = mx.issubdtype(array.dtype, mx.floating)
        return array.astype(getattr(mx, plan.dtype)) if is_float and may_cast(path) else array

    model.update(tree_map_with_path(cast, model.parameters()))
    if plan.options.quantize:
        _quantize(model, bits=int(plan.options.quantize[0]))
    arrays = list(dict(tree_flatten(model.parameters())).values())
    for done, array in enumerate(arrays):  # one by one, so that the unquantized weights are never all there
        telemetry.advance(Progress("Loading weights", done, len(arrays)))
        mx.eval(array)
    mx.clear_cache()
    return Eager(model) if group else model, config


def _classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """Return mlx-lm's classes for a config, with a model that also takes wrapped tensor names."""
    base, arguments = _get_classes(config)

    class Model(base):  # type: ignore[misc, valid-type]
        def sanitize(self, weights: dict[str, Any]) -> Any:
            weights = {plain: weights[name] for name, plain in unwrapped(weights).items()}
            return super().sanitize(weights) if hasattr(base, "sanitize") else weights

    return Model, arguments


def _within_window(plan: Plan, model: Any, whole: dict[str, Any]) -> Plan:
    """Limit the plan's context to the sliding window, if mlx-lm ignores the window.

    Some of mlx-lm's models leave their sliding window out, and are right only within its width.
    """
    config = whole | (whole.get("text_config") or {})
    window = config.get("sliding_window")
    kinds = config.get("layer_types") or ["sliding_attention"]
    is_used = config.get("use_sliding_window") is not False and "sliding_attention" in kinds
    is_honored = any(isinstance(layer, RotatingKVCache) for layer in make_prompt_cache(model))
    if not (window and is_used) or is_honored or plan.context <= window:
        return plan
    problem = f"mlx-lm leaves out this model's sliding window of {window:,} tokens"
    if plan.options.context:
        raise LaunchError(f"{problem}.", "Lower --context to that, or use --engine transformers.")
    note = f"{problem}, so that is the context. --engine transformers has all of it."
    return replace(plan, context=window, notes=(*plan.notes, note))


def _with_legacy_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Add the older names of some config keys.

    Many of mlx-lm's models ignore the keys that transformers 5 saves, and take wrong defaults.
    """
    rope = config.get("rope_parameters") or {}
    main = rope.get("full_attention", rope)
    older = {
        "rope_theta": main.get("rope_theta"),
        "rope_scaling": None if main.get("rope_type", "default") == "default" else main,
        "partial_rotary_factor": main.get("partial_rotary_factor"),
        "rope_local_base_freq": rope.get("sliding_attention", {}).get("rope_theta"),
        "sliding_window_pattern": config.get("_sliding_window_pattern"),
    }
    nested = {"text_config": _with_legacy_keys(config["text_config"])} if config.get("text_config") else {}
    return config | nested | {key: value for key, value in older.items() if value and not config.get(key)}


def _quantize(model: Any, bits: int) -> None:
    own_rule = getattr(model, "quant_predicate", None) or (lambda _path, _module: True)

    def settings(path: str, module: Any) -> Any:
        if not hasattr(module, "to_quantized"):
            return False
        size = next((size for size in _GROUP_SIZES if module.weight.shape[-1] % size == 0), None)
        verdict = bool(size) and own_rule(path, module)
        return {"group_size": size, "bits": bits} if verdict is True else verdict

    nn.quantize(model, class_predicate=settings)
    if not any(hasattr(module, "bits") for module in model.modules()):
        raise LaunchError(
            f"MLX cannot quantize this model: no layer's width is a multiple of {_GROUP_SIZES[-1]}.",
            "Leave out --quantize.",
        )


def _can_batch(model: Any, token_ids: list[int], dtype: str, notes: list[str]) -> bool:
    """Return whether batched passes pass the parity check. If not, add the reason to `notes`."""
    expected = np.asarray(model(mx.array([token_ids]))[0].astype(mx.float32))
    if not parity.is_finite(expected):
        raise not_finite()
    forward = Forward(model, batched=True)
    try:
        parity.check(lambda chunks: np.asarray(mx.stack(forward(chunks))), token_ids, expected, dtype)
    except Exception as error:  # model code that cannot be batched fails in any number of ways
        if is_out_of_memory(error):
            raise
        notes.append(f"It cannot be batched ({innermost(error)}), so each request has its own forward pass.")
        return False
    return True
