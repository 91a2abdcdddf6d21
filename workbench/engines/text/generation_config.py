"""Read a generation config as `generate` does. Each setting that changes an answer is applied or refused."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import fields

from workbench.types.checking import check_options, plain
from workbench.types.errors import InputError, LaunchError
from workbench.types.generation import Generation, TokenRules
from workbench.types.options import Sampling

# Each with the value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "forced_bos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    "assistant_ensemble_weight": None,
}
_UNSUPPORTED_IF_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": 0}
_IDS = "a list of token ids"
_EXPECTED = {
    "do_sample": "true or false",
    "eos_token_id": "a token id or a list of them",
    "bad_words_ids": "a list of lists of token ids",
    "suppress_tokens": _IDS,
    "begin_suppress_tokens": _IDS,
}
_LIBRARY_MAX_LENGTH = 20  # older configs spell out all of the library's defaults


def read_generation(config: Mapping[str, Any], where: str = "The generation config") -> Generation:
    """Return what the config asks for. Raise LaunchError for a value of the wrong type."""
    values = {
        name: list(value) if isinstance(value, range) else plain(value) for name, value in config.items()
    }
    given = {name: value for name, value in values.items() if value not in (None, [], "")}

    def typed(name: str, kind: Any, default: Any = None) -> Any:
        try:
            return msgspec.convert(given[name], kind) if name in given else default
        except msgspec.ValidationError:
            expected = _EXPECTED.get(name, "a whole number")
            raise wrong_type(where, name, given[name], expected) from None

    samples = typed("do_sample", bool | int, False)
    end_ids = typed("eos_token_id", int | tuple[int, ...], ())
    end_ids = (end_ids,) if isinstance(end_ids, int) else end_ids
    rules = {field.name: typed(field.name, field.type, field.default) for field in fields(TokenRules)}
    rules["bad_words_ids"] = tuple(  # as in `generate`, an end token is never a bad word
        word for word in rules["bad_words_ids"] if word and not (len(word) == 1 and word[0] in end_ids)
    )
    off = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLING if samples else _UNSUPPORTED_IF_GREEDY)
    if given.get("top_k") in (0, 1):  # contrastive search needs several candidates
        given.pop("penalty_alpha", None)
    max_length = typed("max_length", int | float, _LIBRARY_MAX_LENGTH)
    return Generation(
        defaults=_defaults(given, where, samples=bool(samples)),
        end_ids=end_ids,
        rules=TokenRules(**rules),
        unsupported=tuple(name for name in off if given.get(name, off[name]) != off[name]),
        max_length=int(max_length)
        if math.isfinite(max_length) and max_length != _LIBRARY_MAX_LENGTH
        else None,
    )


def _defaults(given: Mapping[str, Any], where: str, *, samples: bool) -> Sampling:
    """Return the sampling defaults. Without `do_sample`, a model is greedy."""
    options = {
        "repetition_penalty": "repetition_penalty",
        "stop_strings": "stop",
        "max_new_tokens": "max_tokens",
    }
    options |= {name: name for name in ("temperature", "top_p", "top_k", "min_p") if samples}
    values = {option: given[name] for name, option in options.items() if name in given}
    try:
        return check_options(Sampling, {"temperature": float(samples)} | values)
    except InputError as error:
        [name] = (name for name, option in options.items() if option == error.option)
        problem = error.cause.replace(str(error.option), name, 1)
        raise LaunchError(f"{where} has a wrong value: {problem}", "Correct it there.") from None


def wrong_type(where: str, name: str, value: object, expected: str) -> LaunchError:
    return LaunchError(
        f"{where} has a value of the wrong type: {name} must be {expected}, not {reprlib.repr(value)}.",
        "Correct it there.",
    )


def refuse_settings(names: Iterable[str], engine: str, *, is_forced: bool, remedy: str = "") -> list[str]:
    """Raise LaunchError if there are settings that the engine does not apply. If forced, return a note."""
    if not (listed := ", ".join(names)):
        return []
    if is_forced:
        return [f"It is forced, so these settings of the model are not applied: {listed}."]
    raise LaunchError(
        f"The model's generation config sets {listed}, which is not applied on {engine}, so its answers "
        "would not be those that its makers saw.",
        f"{remedy} To do without, remove that from the config, or launch with --force.".strip(),
    )
