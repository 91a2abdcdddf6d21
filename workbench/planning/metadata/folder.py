"""Read a model's folder and its adapter's as a whole, and refuse what would run as another model."""

from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from workbench.engines.external.arguments import has_flag
from workbench.engines.external.model_defaults import unsupported_rules
from workbench.engines.specs.built_in import LLAMA_CPP, MLX, SGLANG, TRANSFORMERS, VLLM
from workbench.engines.specs.spec import EngineSpec
from workbench.engines.text.generation_config import read_generation, refuse_settings
from workbench.planning.metadata import adapter as lora
from workbench.planning.metadata import agreement, vocabulary
from workbench.planning.metadata.config import GENERATION_CONFIG, text_config
from workbench.planning.metadata.pickles import check_pickles
from workbench.planning.metadata.tensors import Tensor, read_tensors
from workbench.planning.metadata.value_types import check_types
from workbench.planning.sources import adapters
from workbench.planning.sources.files import Files
from workbench.types.errors import Failure, LaunchError
from workbench.types.options import LaunchOptions
from workbench.types.plan import ModelMetadata

_KNOWN = (TRANSFORMERS, LLAMA_CPP, MLX, VLLM, SGLANG)
_USE_TRANSFORMERS = "Use --engine transformers."


class Folder:
    """A Folder holds a model's files with its adapter's. `metadata` describes the two together."""

    def __init__(
        self, files: Files, metadata: ModelMetadata, adapter: Files | None, options: LaunchOptions
    ) -> None:
        self._files, self._options, self.metadata = files, options, metadata
        self._adapter = None if files.is_gguf else adapter  # that option is refused elsewhere
        self._check_embedded_adapter()
        if self._adapter:
            check_types(self._adapter)
            lora.check_adapter(self._adapter)
            check_pickles(self._adapter, self._adapter_tensors, r"adapter_model\.bin")
            if GENERATION_CONFIG in self._adapter.names:
                own = read_generation(
                    self._adapter.read_json(GENERATION_CONFIG), self._adapter.where(GENERATION_CONFIG)
                )
                own = replace(own, end_ids=own.end_ids or metadata.generation.end_ids)
                self.metadata = replace(metadata, generation=own)

    def check(self, spec: EngineSpec) -> list[str]:
        """Raise LaunchError unless the engine runs the model as it was saved. Return notes on what is forced.

        Some checks need whole files, and pass until those are downloaded.
        """
        if spec not in _KNOWN:  # another package's engine reads the files in its own way
            return []
        options, generation = self._options, self.metadata.generation
        has_own_tokenizer = has_flag(options.engine_arg, "--tokenizer", "--tokenizer-path")
        if not (self.metadata.has_tokenizer or has_own_tokenizer or self._tokenizer is self._adapter):
            raise vocabulary.no_tokenizer(self._files)
        self._check_engine(spec)
        doubts = [*self.metadata.doubts, *self._doubts(with_tokenizer=not has_own_tokenizer)]
        if doubts and not options.force:
            raise LaunchError(doubts[0].cause, f"{doubts[0].remedy} --force launches it as it is.")
        notes = refuse_settings(generation.unsupported, spec.name, is_forced=options.force)
        if spec.server:
            rules = unsupported_rules(generation.rules)
            notes += refuse_settings(rules, spec.name, is_forced=options.force, remedy=_USE_TRANSFORMERS)
        # A runner makes its own note on the settings, since it also serves objects.
        return [*(f"It is forced. {doubt.cause}" for doubt in doubts), *(notes if spec.server else [])]

    @cached_property
    def _tokenizer(self) -> Files:
        return self._adapter if self._adapter and vocabulary.has_vocabulary(self._adapter) else self._files

    @cached_property
    def _adapter_tensors(self) -> dict[str, Tensor]:
        return read_tensors(self._adapter) if self._adapter else {}

    def _doubts(self, *, with_tokenizer: bool) -> Iterator[Failure]:
        if self._adapter:
            yield from lora.doubts(self._adapter, self._files.read_json("config.json"))
        if with_tokenizer and self._tokenizer.is_here(vocabulary.FILE):
            yield from self._tokenizer_doubts

    @cached_property
    def _tokenizer_doubts(self) -> list[Failure]:
        num_rows = self.metadata.vocab_size
        if self._adapter:
            num_rows = lora.num_embeddings(self._adapter, self._adapter_tensors, num_rows)
        return list(vocabulary.doubts(self._tokenizer, num_rows, self.metadata.generation.end_ids))

    def _check_embedded_adapter(self) -> None:
        files = self._files
        is_named = (
            self._adapter and self._adapter.repository.folder.resolve() == files.repository.folder.resolve()
        )
        if not (files.is_gguf or is_named) and adapters.is_adapter(list(files.repository.sizes)):
            raise LaunchError(
                f"{files.source} holds whole weights and an adapter, which may have been merged into them.",
                f"If it was not, add --adapter {files.source}. If it was, remove {adapters.CONFIG}.",
            )

    def _check_engine(self, spec: EngineSpec) -> None:
        files = self._files
        if spec is TRANSFORMERS or files.is_gguf:
            return
        if spec.server and self.metadata.wrapper:
            raise LaunchError(
                f"{spec.name} cannot read tensor names with a wrapper's {self.metadata.wrapper!r} in them.",
                f"{_USE_TRANSFORMERS} Or unwrap the model, and save it again.",
            )
        if self._adapter and (what := lora.beyond_a_plain_lora(self._adapter, self._adapter_tensors)):
            raise LaunchError(
                f"{self._adapter.source} has {what}, which is not applied on {spec.name}.",
                f"{_USE_TRANSFORMERS} Or merge the adapter, and launch the result.",
            )
        if files.weights and all(map(files.is_here, files.weights)) and self._has_head_of_its_own:
            raise LaunchError(
                f"{files.where('config.json')} sets tie_word_embeddings, and lm_head.weight differs from the "
                f"embedding, so {spec.name} would drop it.",
                "Set tie_word_embeddings to false there, or use --engine transformers.",
            )

    @cached_property
    def _has_head_of_its_own(self) -> bool:
        config = text_config(self._files.optional_json("config.json"))
        return agreement.has_head_of_its_own(self._files, config, read_tensors(self._files))
