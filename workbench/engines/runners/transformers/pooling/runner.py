"""Run embedding and reranking models with transformers."""

import inspect
from array import array
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from workbench.engines.batching.pooling.runner import PoolingInput, PoolingRunner
from workbench.engines.runners.transformers.loading.weights import load_model
from workbench.engines.runners.transformers.pooling.head import Head
from workbench.engines.runners.transformers.runner import own_threads, return_freed_memory
from workbench.engines.telemetry.store import Telemetry
from workbench.types.errors import Failure, NumericsError
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo

# Padding, in tokens, that costs as much as one more forward pass does.
_CPU_PADDING, _GPU_PADDING = 48, 4096
_NOT_FINITE = Failure.of(NumericsError("The model's output is NaN or infinite."))


class TransformersPoolingRunner(PoolingRunner):
    """This PoolingRunner runs texts of similar length together, in padded batches."""

    def __init__(self, plan: Plan, telemetry: Telemetry) -> None:
        assert plan.pooling
        telemetry.log(f"transformers {transformers.__version__}, torch {torch.__version__}")
        self._plan, self._pooling, self._threads = plan, plan.pooling, own_threads(plan)
        self._model = model = load_model(plan, telemetry)
        self._head = Head(plan.pooling, plan.checkpoint.path, str(model.device))
        self._accepted = set(inspect.signature(model.forward).parameters)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            plan.checkpoint.path, trust_remote_code=plan.options.trust_remote_code
        )
        # Turning truncation on or off changes a tokenizer, and several threads use it.
        self._tokenizers = {False: tokenizer, True: deepcopy(tokenizer)}
        self._special_ids = frozenset(tokenizer.all_special_ids)
        config = model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:  # a decoder finds its last token by this
            config.pad_token_id = tokenizer.pad_token_id or 0
        self._pad_id = config.pad_token_id
        task, dimensions = plan.pooling.task, None
        for truncate in self._tokenizers:
            probe = self.tokenize(["a"], "b" if task == "rerank" else None, "", truncate=truncate)
        if task == "embed":
            dimensions = self._forward(probe).shape[1]
        self.info = EngineInfo(
            engine=plan.engine,
            capabilities=frozenset({task, "steps"}),
            device=plan.device,
            node=plan.node,
            dtype=plan.dtype,
            quantization=plan.quantization,
            context=plan.context,
            weights_bytes=sum(parameter.nbytes for parameter in model.parameters()),
            dimensions=dimensions,
            notes=plan.notes,
        )

    def tokenize(
        self, texts: list[str], query: str | None, prompt: str, *, truncate: bool
    ) -> list[PoolingInput]:
        def encode(*columns: list[str]) -> Any:
            lowered = (
                [[text.lower() for text in column] for column in columns]
                if self._pooling.is_lower_case
                else columns
            )
            return self._tokenizers[truncate](
                *lowered,
                truncation=truncate and "longest_first",
                max_length=self._plan.context if truncate else None,
                return_attention_mask=False,
                verbose=False,
            )

        encoded = (
            encode([prompt + text for text in texts])
            if query is None
            else encode([prompt + query] * len(texts), texts)
        )
        num_unpooled = 0
        if prompt and not self._pooling.pools_prompt:
            [own] = encode([prompt])["input_ids"]
            num_unpooled = len(own) - (own[-1] in self._special_ids)
        types = encoded.get("token_type_ids") if "token_type_ids" in self._accepted else None
        return [  # as arrays, a corpus takes a ninth of the memory
            PoolingInput(array("i", ids), array("b", types[index]) if types else None, num_unpooled)
            for index, ids in enumerate(encoded["input_ids"])
        ]

    def pool(self, texts: list[PoolingInput]) -> list[bytes | Failure]:
        self._threads.adjust()
        rows: list[bytes | Failure] = [_NOT_FINITE] * len(texts)
        lengths = [len(text.token_ids) for text in texts]
        for group in _groups(lengths, _CPU_PADDING if self._plan.device == "cpu" else _GPU_PADDING):
            for at, row in zip(group, self._forward([texts[at] for at in group]).cpu().numpy(), strict=True):
                if (dimensions := texts[at].dimensions) and dimensions < len(row):
                    row = row[:dimensions] / (
                        np.linalg.norm(row[:dimensions]) if self._pooling.is_normalized else 1
                    )
                if np.isfinite(row).all():
                    rows[at] = row.astype(np.float32).tobytes()
        return rows

    def close(self) -> None:
        del self._model, self._head
        return_freed_memory(self._plan.device)

    @torch.inference_mode()
    def _forward(self, texts: list[PoolingInput]) -> Tensor:
        """Run one padded batch. The first of `texts` is the longest."""
        device, width = self._model.device, len(texts[0].token_ids)

        def padded(rows: list[Sequence[int]], filler: int) -> Tensor:
            table = np.full((len(rows), width), filler, np.int64)
            for index, row in enumerate(rows):
                table[index, : len(row)] = row
            return torch.from_numpy(table).to(device)

        bounds = torch.tensor([[text.num_unpooled, len(text.token_ids)] for text in texts], device=device)
        positions = torch.arange(width, device=device)
        is_token = positions < bounds[:, 1:]
        inputs: dict[str, object] = {
            "input_ids": padded([text.token_ids for text in texts], self._pad_id),
            "attention_mask": is_token.long(),
        }
        if texts[0].type_ids is not None:
            inputs["token_type_ids"] = padded([text.type_ids or () for text in texts], 0)
        output = self._model(**inputs, **({"use_cache": False} if "use_cache" in self._accepted else {}))
        if self._pooling.task == "embed":
            return self._head(output.last_hidden_state, is_token & (positions >= bounds[:, :1]))
        scores: Tensor = output.logits.float()
        return scores.sigmoid() if self._pooling.has_sigmoid else scores


def _groups(lengths: list[int], max_padding: int) -> Iterator[list[int]]:
    """Yield the indexes of the texts that share a forward pass, each group with its longest first."""
    group: list[int] = []
    padding = 0
    for at in sorted(range(len(lengths)), key=lambda at: -lengths[at]):
        padding += lengths[group[0]] - lengths[at] if group else 0
        if padding > max_padding:
            yield group
            group, padding = [], 0
        group.append(at)
    yield group
