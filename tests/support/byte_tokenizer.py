"""The scripted model's tokenizer gives each byte a token, and needs no ML library.

Its ids are those of `tiny.byte_tokenizer`, so one script suits both the scripted and the tiny real model.
"""

import json
import re
from functools import cached_property

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workbench.engines.text.chat_encoder import ChatEncoder

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

SPECIALS = ["<|im_start|>", "<|im_end|>"]
END = 1
VOCAB_SIZE = 264  # a little more than the tokenizer has, as in many real models

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = [*_PRINTABLE, *(byte for byte in range(256) if byte not in _PRINTABLE)]  # in GPT-2's order
_ID_OF_BYTE = {byte: token_id for token_id, byte in enumerate(_BYTES, len(SPECIALS))}


class ByteTokenizer:
    """This implements the engine's Tokenizer protocol.

    `controls` are more control tokens, and `words` are texts that get one token each. Six fit in all.
    """

    vocab_size = VOCAB_SIZE
    end_ids = frozenset({END})
    adds_leading_space = False

    def __init__(self, template=TEMPLATE, controls=(), words=()):
        self.template = template or ""
        self._pieces = [*map(str.encode, SPECIALS), *(bytes([byte]) for byte in _BYTES)]
        self._pieces += map(str.encode, (*controls, *words))
        self._controls = {text: self._pieces.index(text.encode()) for text in (*SPECIALS, *controls)}
        self.encode_chat = ChatEncoder(set(self._controls), self.render_chat, self.encode).encode
        self._added = self._controls | {word: self._pieces.index(word.encode()) for word in words}
        self._added_pattern = _any_of(self._added)
        self.control_ids = frozenset(self._controls.values())

    def encode(self, text, *, add_special_tokens=True):
        token_ids = []
        for piece in self._added_pattern.split(text):
            if piece in self._added:
                token_ids.append(self._added[piece])
            else:
                token_ids += map(_ID_OF_BYTE.get, piece.encode())
        return token_ids

    def decode(self, token_ids, *, skip_special_tokens=False):
        skipped = self.control_ids if skip_special_tokens else ()
        return b"".join(self.token_bytes(i) for i in token_ids if i not in skipped).decode(errors="replace")

    def render_chat(self, conversation, variables):
        return self._compiled.render(messages=conversation, add_generation_prompt=True, **variables)

    def find(self, spelling):
        return self._added.get(spelling)

    def token_bytes(self, token_id):
        return self._pieces[token_id] if token_id < len(self._pieces) else b""

    @cached_property
    def _compiled(self):
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        environment.globals["raise_exception"] = _raise
        return environment.from_string(self.template)


def _any_of(texts):
    return re.compile(f"({'|'.join(map(re.escape, texts))})")


def _raise(message):
    raise TemplateError(message)
