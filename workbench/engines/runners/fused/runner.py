"""The fused runner does a forward pass in the kernels, then samples with numpy."""

from dataclasses import dataclass

from workbench.engines.batching.cache import KVCache
from workbench.engines.batching.runner import Chunk, Outcome, Runner
from workbench.engines.runners.cache_size import CacheSize
from workbench.engines.runners.fused.adapter import PackedAdapter
from workbench.engines.runners.fused.model import FusedModel
from workbench.engines.runners.fused.recipe import Recipe
from workbench.engines.runners.fused.tensors import StoredTensors
from workbench.engines.runners.info import describe
from workbench.engines.runners.kernels.cpu.linear import LinearMethod, main_format
from workbench.engines.runners.kernels.cpu.pool import ThreadPool
from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.lora import read_lora
from workbench.engines.runners.numpy_sampler import sample_outcomes
from workbench.engines.runners.saved_tokenizer import SavedTokenizer
from workbench.engines.telemetry.store import Telemetry
from workbench.engines.text.tokenizer import Tokenizer
from workbench.types.internals import Adapter
from workbench.types.plan import Plan
from workbench.types.records import EngineInfo, Progress


@dataclass
class FusedRunner(Runner):
    """This Runner serves a FusedModel. `load_fused_runner` builds it."""

    info: EngineInfo
    tokenizer: Tokenizer
    cache: KVCache
    forward: FusedModel

    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        return sample_outcomes(self.forward(chunks), chunks)

    def load_adapter(self, adapter: Adapter) -> object:
        return PackedAdapter(read_lora(adapter), self.forward.layers)

    def close(self) -> None:
        del self.forward, self.cache


def load_fused_runner(plan: Plan, telemetry: Telemetry, recipe: Recipe, pool: ThreadPool) -> FusedRunner:
    """Pack the weights. Raise ValueError if the model then fails its check."""
    telemetry.log(recipe.versions)
    cache_size = CacheSize.of(plan, max(layer.window for layer in recipe.layers))
    model = FusedModel(
        recipe,
        StoredTensors(plan.checkpoint.weights),
        LinearMethod(pool, plan.options.quantize),
        cache_size,
        lambda done, total: telemetry.advance(Progress("Loading weights", done, total)),
    )
    size, end_ids = recipe.vocab_size, recipe.generation.end_ids
    if recipe.tokenizer:
        tokenizer = LibraryTokenizer(SavedTokenizer(recipe.tokenizer), vocab_size=size, end_ids=end_ids)
    else:
        tokenizer = LibraryTokenizer.load(plan.tokenizer_folder, vocab_size=size, end_ids=end_ids)
    info = describe(
        plan,
        tokenizer,
        [],
        generation=recipe.generation,
        weights_bytes=sum(matrix.num_bytes for matrix in model.matrices),
        kv_bytes=model.kv_bytes,
        cache="paged",
        window=cache_size.window,
        linear=main_format(model.matrices),
        layers="fused",
        internals=model.layers.internals,
    )
    return FusedRunner(info, tokenizer, cache_size.make_cache(plan.max_step_tokens), model)
