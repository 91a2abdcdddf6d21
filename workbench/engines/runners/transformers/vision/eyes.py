"""Read a prompt's pictures, and run the vision encoder once for each."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from workbench.engines.batching.sight import Shown, Sight
from workbench.engines.media.videos import Clip
from workbench.engines.runners.transformers.vision.features import Features, TensorSight, placeholder_ids
from workbench.engines.runners.transformers.vision.processor import Decoded, Inputs, Processor
from workbench.engines.runners.transformers.vision.recent import Recent
from workbench.engines.text.tokenizer import Conversation, Variables
from workbench.types.errors import ContextLengthError, EngineError, InputError, NumericsError
from workbench.types.media import MAX_REQUEST_PIXELS, Media, split_at_marks

_FEATURE_BYTES = _PIXEL_BYTES = 256 * 10**6
_PROMPT_BYTES = 16 * 10**6

BothWays = Literal["nowhere", "in all layers", "in sliding layers"]  # a picture's tokens attend to each other


def outside_the_decoder(model: Any) -> set[nn.Module]:
    """The encoders and their projections."""
    return set(model.modules()) - {*model.get_decoder().modules(), model.get_output_embeddings()}


def alone(item: Media) -> Conversation:
    return [{"role": "user", "content": f"{item.mark}Describe it."}]


class TransformersEyes:
    def __init__(self, model: Any, processor: Processor, context: int) -> None:
        self.both_ways: BothWays = "nowhere"
        self._model, self._processor, self._context = model, processor, context
        self._placeholders = {token: name for name, token in reversed(placeholder_ids(model.config).items())}
        self._features = Recent[Features](_FEATURE_BYTES)
        # On their way to the encoder. Those of a long queue are made anew.
        self._pixels = Recent[Inputs](_PIXEL_BYTES)
        self._prompts = Recent[TensorSight](_PROMPT_BYTES)
        self._carry_on: Callable[[], None] = lambda: None
        for module in outside_the_decoder(model):
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(lambda *_: self._carry_on())

    def read(self, conversation: Conversation, variables: Variables, media: list[Media]) -> TensorSight:
        return self.read_as(conversation, variables, media, tiles=self._processor.tiles(media))

    def read_as(
        self, conversation: Conversation, variables: Variables, media: list[Media], *, tiles: bool
    ) -> TensorSight:
        by_mark = {item.mark: item for item in media}
        pieces = (piece for message in conversation for piece in split_at_marks(message["content"], by_mark))
        ordered = [piece for piece in pieces if isinstance(piece, Media)]
        key = hashlib.sha256(repr((conversation, variables, ordered, tiles)).encode()).digest()
        if (known := self._prompts.get(key)) is None:  # scoring choices reads one prompt many times
            known = self._read(conversation, variables, ordered, tiles)
            self._prompts.put(key, known, 100 * len(known.token_ids))
        shown = [replace(own, media=item) for own, item in zip(known.shown, ordered, strict=False)]
        wholes = _runs([at for own in shown for at in own.positions]) if self.both_ways != "nowhere" else []

        def remake(item: Media) -> Inputs:
            if len(shown) == len(ordered):
                return self.inputs_of(item, tiles=tiles)
            decoded = {other: self._processor.decode(other) for other in ordered}
            return self._processor.process(conversation, variables, decoded, tiles=tiles)

        is_windowed = self.both_ways == "in sliding layers"
        return replace(
            known, shown=shown, wholes=wholes, are_wholes_windowed=is_windowed, features={}, remake=remake
        )

    def recall(self, sight: Sight) -> bool:
        assert isinstance(sight, TensorSight)
        for shown in sight.shown:
            if features := self._features.get(shown.key):
                sight.features[shown.key] = features
        return all(shown.key in sight.features for shown in sight.shown)

    def encode(self, sight: Sight, carry_on: Callable[[], None]) -> None:
        assert isinstance(sight, TensorSight)
        self._carry_on = carry_on
        try:
            for shown in sight.shown:
                if shown.key not in sight.features:
                    sight.features[shown.key] = self._encode(shown, sight)
        finally:
            self._carry_on = lambda: None

    def inputs_of(self, item: Media, *, tiles: bool) -> Inputs:
        return self._processor.process(alone(item), {}, {item: self._processor.decode(item)}, tiles=tiles)

    def on_device(self, inputs: Inputs) -> Inputs:
        device, dtype = self._model.device, self._model.dtype
        return {
            name: value.to(device, dtype if value.is_floating_point() and "pixel" in name else None)
            if isinstance(value, Tensor)
            else value
            for name, value in inputs.items()
        }

    def _read(
        self, conversation: Conversation, variables: Variables, ordered: list[Media], tiles: bool
    ) -> TensorSight:
        decoded: dict[Media, Decoded] = {}
        counts: dict[Media, int] = {}
        keys = {item: f"{item.digest} {tiles}".encode() for item in ordered}
        for item in keys:
            decoded[item] = self._processor.decode(item)
            _check_pixels(decoded)
            if len(ordered) > 1:  # before all are processed at once, which too many would not survive
                counts[item] = self._count(item, decoded[item], keys[item], tiles)
                self._check_room(sum(counts.get(other, 0) for other in ordered))
        inputs = self._processor.process(conversation, variables, decoded, tiles=tiles)
        token_ids = inputs["input_ids"][0].tolist()
        places = [at for at, token_id in enumerate(token_ids) if token_id in self._placeholders]
        if len(ordered) == 1:
            counts[ordered[0]] = len(places)
            self._check_room(len(places))
            self._keep(keys[ordered[0]], inputs)
        elif (
            places
            and len(places) != sum(counts[item] for item in ordered)
            and len({item.kind for item in ordered}) == 1
        ):
            # This processor treats several otherwise than each alone, so they are encoded as one.
            joint = hashlib.sha256(b"".join(keys[item] for item in ordered)).digest()
            ordered, keys, counts = ordered[:1], {ordered[0]: joint}, {ordered[0]: len(places)}
            self._keep(joint, inputs)
        if not places or len(places) != sum(counts[item] for item in ordered):
            raise InputError(
                "The model's chat template leaves out a picture or a video of these messages.",
                "Most take them only in the user's messages.",
                option="messages",
            )
        rest = iter(places)
        shown = [
            Shown(_without_files(item), keys[item], list(islice(rest, counts[item]))) for item in ordered
        ]
        # As `generate` finds them: some models give a picture's tokens rows and columns.
        others = {name: value for name, value in inputs.items() if name != "input_ids"}
        positions = self._model._prepare_position_ids_for_generation(inputs["input_ids"], others)
        return TensorSight(token_ids, shown, positions=positions.reshape(-1, len(token_ids)))

    def _count(self, item: Media, decoded: Decoded, key: bytes, tiles: bool) -> int:
        if features := self._features.get(key):
            return len(features.layers[0])
        inputs = self._pixels.get(key) or self._processor.process(
            alone(item), {}, {item: decoded}, tiles=tiles
        )
        self._keep(key, inputs)
        return sum(token_id in self._placeholders for token_id in inputs["input_ids"][0].tolist())

    def _keep(self, key: bytes, inputs: Inputs) -> None:
        if self._features.get(key) is None:
            self._pixels.put(key, inputs, sum(getattr(value, "nbytes", 0) for value in inputs.values()))

    def _check_room(self, num_tokens: int) -> None:
        if num_tokens >= self._context:
            raise ContextLengthError(
                f"The pictures alone take at least {num_tokens} tokens, and the context has {self._context}.",
                "Send fewer, or launch with a larger context, a lower --max-frames or a lower resolution in "
                "--processor-kwargs.",
            )

    def _encode(self, shown: Shown, sight: TensorSight) -> Features:
        assert sight.remake
        inputs = self.on_device(self._pixels.pop(shown.key) or sight.remake(shown.media))
        with torch.inference_mode():
            prepared = self._model._prepare_multimodal_encoder_kwargs_for_generation(inputs)
            [output] = prepared["mm_encoder_outputs"].values()
            # By its placeholder: some models spell a video's frames as pictures.
            features = Features.of(self._placeholders[sight.token_ids[shown.positions[0]]], output)
        if len(features.layers[0]) != len(shown.positions):
            raise EngineError(
                f"The encoder gives {len(features.layers[0])} features for the {len(shown.positions)} tokens "
                f"of {shown.media.label}.",
                "Try --engine vllm.",
            )
        if not all(rows.isfinite().all() for rows in features.layers):
            raise NumericsError("The vision encoder's output is NaN or infinite.")
        self._features.put(shown.key, features, sum(rows.nbytes for rows in features.layers))
        return features


def _without_files(item: Media) -> Media:
    """A remembered prompt must not keep a video in memory."""
    return Media(item.kind, item.mime, (), item.digest, item.label)


def _check_pixels(decoded: dict[Media, Decoded]) -> None:
    frames = (frame for own in decoded.values() for frame in (own.frames if isinstance(own, Clip) else [own]))
    if sum(frame.width * frame.height for frame in frames) > MAX_REQUEST_PIXELS:
        raise InputError(
            f"A request's pictures and frames may have {MAX_REQUEST_PIXELS:,} pixels in all.",
            "Scale them down.",
        )


def _runs(positions: list[int]) -> list[range]:
    runs = ([at for _, at in run] for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return [range(run[0], run[-1] + 1) for run in runs]
