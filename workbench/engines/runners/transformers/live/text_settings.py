"""Follow a live model's tokenizer, chat template and generation config."""

import hashlib
import threading
from copy import deepcopy
from functools import cached_property
from typing import Any

from workbench.engines.runners.library_tokenizer import LibraryTokenizer
from workbench.engines.runners.transformers.live.changes import plain
from workbench.engines.runners.transformers.live.user_code import is_library_object
from workbench.engines.text.generation_config import read_generation
from workbench.types.generation import Generation
from workbench.types.live_model import LiveModel

_IRRELEVANT = {
    *("name_or_path", "init_kwargs", "files_loaded", "vocab_file", "merges_file", "deprecation_warnings"),
    *("verbose", "padding_side", "truncation_side", "model_max_length", "cache"),
    *("transformers_version", "pad_token_id", "_from_model_config", "_original_object_hash", "_commit_hash"),
}
_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MAX_ENTRIES = 1000  # a larger attribute is a vocabulary, too slow to compare for each request


class _TokenizerCopy:
    """This is our copy of the tokenizer. Encoding changes its padding and truncation, so threads clash."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = deepcopy(tokenizer)
        self.vocabulary = repr(sorted(self.tokenizer.get_vocab().items()))
        whole = self.vocabulary
        if backend := getattr(self.tokenizer, "backend_tokenizer", None):
            backend.no_padding()
            backend.no_truncation()
            whole = backend.to_str()
        self.fingerprint = _digest((whole, _attributes(tokenizer), _special_tokens(tokenizer)))


class TextSettings:
    """TextSettings holds how a live model read prompts and sampled replies at one time."""

    def __init__(self, copy: _TokenizerCopy, live_model: LiveModel) -> None:
        model = live_model.base
        self._copy, self._generation_config = copy, deepcopy(live_model.generation_config)
        self._vocab_size = model.config.get_text_config().vocab_size
        self.fingerprint = _digest((copy.fingerprint, _attributes(self._generation_config, whole=True)))
        # Stored checkpoints are keyed by this hash, so it must never change.
        config = sorted(item for item in model.config.to_dict().items() if item[0] != "use_cache")
        ends = (copy.tokenizer.eos_token, model.generation_config.eos_token_id)
        hashed = f"({config!r}, {ends!r}, {copy.tokenizer.chat_template!r}, {copy.vocabulary})"
        self.settings_fingerprint = hashlib.sha256(hashed.encode()).hexdigest()

    @cached_property
    def tokenizer(self) -> LibraryTokenizer:
        end_ids = self.generation.end_ids
        return LibraryTokenizer(self._copy.tokenizer, vocab_size=self._vocab_size, end_ids=end_ids)

    @cached_property
    def generation(self) -> Generation:
        return read_generation(self._generation_config.to_dict())


class TextFollower:
    """A TextFollower makes new TextSettings whenever the object has changed. Any thread may use it."""

    def __init__(self, live_model: LiveModel) -> None:
        self._live_model, self._lock = live_model, threading.Lock()
        self._copy: _TokenizerCopy | None = None
        self._settings: TextSettings | None = None
        self._stamps: tuple[object, object] = (None, None)

    @property
    def has_user_code(self) -> bool:
        return not is_library_object(self._live_model.tokenizer)

    def current(self) -> TextSettings:
        with self._lock:
            tokenizer, model = self._live_model.tokenizer, self._live_model.base
            configs = (model.config.to_dict(), _attributes(self._live_model.generation_config, whole=True))
            stamps = (_tokenizer_stamp(tokenizer), configs)
            if self._copy is None or stamps[0] != self._stamps[0]:
                self._copy = _TokenizerCopy(tokenizer)
            if self._settings is None or stamps != self._stamps:
                self._settings, self._stamps = TextSettings(self._copy, self._live_model), stamps
            return self._settings


def _tokenizer_stamp(tokenizer: Any) -> list[object]:
    """Return what tells one state of a tokenizer from another, without reading its vocabulary."""
    stamp = [type(tokenizer), len(tokenizer), _attributes(tokenizer), _special_tokens(tokenizer)]
    stamp += [dict(tokenizer.added_tokens_decoder), *filter(callable, vars(tokenizer).values())]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        stages = (getattr(backend, name) for name in _STAGES)
        stamp += [id(backend), type(backend.model), getattr(backend.model, "dropout", None)]
        stamp += [None if stage is None else stage.__getstate__() for stage in stages]
    return stamp


def _special_tokens(tokenizer: Any) -> object:
    return plain(tokenizer.special_tokens_map)


def _attributes(holder: object, *, whole: bool = False) -> object:
    return plain(
        {
            name: value
            for name, value in vars(holder).items()
            if name not in _IRRELEVANT
            and (whole or not isinstance(value, dict | list) or len(value) <= _MAX_ENTRIES)
        }
    )


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
