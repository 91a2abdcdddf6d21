"""These records hold what a model's generation config says."""

from msgspec import Struct
from msgspec.structs import replace

from workbench.types.options import Sampling


class TokenRules(Struct, frozen=True, kw_only=True):
    """TokenRules holds the settings that ban tokens. They apply to every request, as in `generate`."""

    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0

    def within(self, vocab_size: int) -> "TokenRules":
        """Return the rules without the tokens that the model lacks, and so never writes."""
        known = range(vocab_size)
        return replace(
            self,
            bad_words_ids=tuple(word for word in self.bad_words_ids if word[-1] in known),
            suppress_tokens=tuple(i for i in self.suppress_tokens if i in known),
            begin_suppress_tokens=tuple(i for i in self.begin_suppress_tokens if i in known),
        )


class Generation(Struct, frozen=True, kw_only=True):
    """Generation says how a model's makers have it choose its tokens."""

    defaults: Sampling = Sampling()
    end_ids: tuple[int, ...] = ()
    rules: TokenRules = TokenRules()
    unsupported: tuple[str, ...] = ()  # the settings that change answers, and that no engine of ours applies
    max_length: int | None = None
