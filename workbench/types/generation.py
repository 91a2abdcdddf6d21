"""These records hold what a model's generation config says."""

from msgspec import Struct

from workbench.types.options import Sampling


class TokenRules(Struct, frozen=True, kw_only=True):
    """TokenRules holds the settings that ban tokens. They apply to every request, as in `generate`."""

    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0


class Generation(Struct, frozen=True, kw_only=True):
    """Generation says how a model's makers have it choose its tokens."""

    defaults: Sampling = Sampling()
    end_ids: tuple[int, ...] = ()
    rules: TokenRules = TokenRules()
    unsupported: tuple[str, ...] = ()  # the settings that change answers, and that no engine of ours applies
    max_length: int | None = None
