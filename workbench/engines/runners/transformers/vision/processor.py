"""Turn a conversation with media marks into model inputs, using the model's transformers processor."""

import inspect
import re
import threading
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.utils.chat_template_utils import _get_template_variables
from transformers.video_utils import VideoMetadata

from workbench.engines.media import images, videos
from workbench.engines.runners.library_tokenizer import LibraryTokenizer, controls_of
from workbench.engines.text.tokenizer import Conversation, Variables
from workbench.types.errors import InputError, LaunchError, innermost, suggest
from workbench.types.media import DEFAULT_FRAMES, Media, split_at_marks
from workbench.types.plan import Plan

Decoded = Image.Image | videos.Clip
Inputs = dict[str, Any]
_TILING = "do_image_splitting"
_OURS = {
    "return_tensors",
    "device",
    "video_metadata",
    "do_sample_frames",
    "num_frames",
    "fps",
    "sample_indices_fn",
}


class Processor:
    """A Processor wraps the model's AutoProcessor. Several threads may use it."""

    def __init__(self, plan: Plan, tokenizer: LibraryTokenizer) -> None:
        library = self._library = transformers.AutoProcessor.from_pretrained(
            plan.processor_folder, trust_remote_code=plan.options.trust_remote_code
        )
        if getattr(library, "image_processor", None) is None:
            raise ValueError("it has no image processor")
        if plan.tokenizer_folder != plan.checkpoint.path or not library.chat_template:
            own = transformers.AutoTokenizer.from_pretrained(
                plan.tokenizer_folder, trust_remote_code=plan.options.trust_remote_code
            )
            library.chat_template = own.chat_template or library.chat_template
            if len(own) != len(library.tokenizer):  # the adapter has added tokens
                library.tokenizer = own
        if not library.chat_template:
            raise ValueError("it has no chat template")
        tokenizer.adopt_template(templates := library.chat_template)
        self._spell = tokenizer.spell
        source = templates["default"] if isinstance(templates, dict) else templates
        self.max_frames = plan.options.max_frames or DEFAULT_FRAMES
        self._takes_video = getattr(library, "video_processor", None) is not None
        self._settings = plan.options.processor_kwargs or {}
        self._check_settings()
        # Any other would be taken for a setting of the processor, and some of those name files to read.
        reserved = inspect.signature(transformers.ProcessorMixin.apply_chat_template).parameters
        self._variables = set(_get_template_variables(source)) - reserved.keys() | {"tools"}
        controls = controls_of(library.tokenizer, source) | set(library.all_special_multimodal_tokens)
        starts = (f"{re.escape(c[0])}(?={re.escape(c[1:])})" for c in sorted(controls) if c[1:])
        self._control_starts = re.compile("|".join(starts) or "(?!)")
        self._lock = threading.Lock()  # some set their tokenizer's padding on each call
        greeting = [{"role": "user", "content": "Hi"}]
        tokenizer.match_chat_prefix(
            greeting, self.process(greeting, {}, {}, tiles=True)["input_ids"][0].tolist()
        )

    @property
    def tiles_by_default(self) -> bool:
        """Return whether the processor splits images into tiles by default, with no setting from the user."""
        return _TILING not in self._settings and bool(getattr(self._library.image_processor, _TILING, False))

    def tiles(self, media: list[Media]) -> bool:
        """Return whether these media may be split into tiles.

        Video frames that go in as images may not: a few would fill the context.
        """
        return self._takes_video or all(item.kind == "image" for item in media)

    def decode(self, item: Media) -> Decoded:
        if item.kind == "image":
            return images.decode(item.files[0], item.label)
        return videos.sample(item, self.max_frames)

    def process(
        self, conversation: Conversation, variables: Variables, decoded: dict[Media, Decoded], *, tiles: bool
    ) -> Inputs:
        by_mark, messages, clips = {item.mark: item for item in decoded}, [], list[videos.Clip]()
        for message in self._escape_controls(conversation):
            pieces = split_at_marks(message["content"], by_mark)
            contents = [piece if isinstance(piece, str) else decoded[piece] for piece in pieces]
            clips += (piece for piece in contents if isinstance(piece, videos.Clip) and self._takes_video)
            if all(isinstance(piece, str) for piece in contents):
                messages.append(self._spell(message))
            else:
                messages.append(
                    message | {"content": [part for piece in contents for part in self._parts(piece)]}
                )
        settings = dict(self._settings)
        if not tiles and hasattr(self._library.image_processor, _TILING):
            settings.setdefault(_TILING, False)
        if clips:
            settings |= {"do_sample_frames": False, "video_metadata": list(map(_metadata, clips))}
        given = self._escape_controls(
            {name: value for name, value in variables.items() if name in self._variables}
        )
        try:
            with self._lock:
                inputs = self._library.apply_chat_template(
                    messages,
                    add_generation_prompt=True,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs=settings,
                    **given,
                )
        except Exception as error:  # such as an image that is too narrow, or one in a system message
            what = next(iter(decoded)).label if len(decoded) == 1 else "these messages"
            raise InputError(f"The model's processor rejects {what}.", detail=innermost(error)) from None
        return dict(inputs)

    def _parts(self, piece: str | Decoded) -> list[dict[str, Any]]:
        if isinstance(piece, str):
            return [{"type": "text", "text": piece}]
        if isinstance(piece, videos.Clip) and self._takes_video:
            return [{"type": "video", "video": np.stack([np.asarray(frame) for frame in piece.frames])}]
        frames = piece.frames if isinstance(piece, videos.Clip) else [piece]
        return [{"type": "image", "image": frame} for frame in frames]

    def _escape_controls(self, value: Any) -> Any:
        """Escape control tokens in the user's text with a zero-width space, so that they stay ordinary text.

        A processor tokenizes the whole text itself, so it cannot be given that in pieces.
        """
        if isinstance(value, dict):
            return {self._escape_controls(key): self._escape_controls(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape_controls, value))
        return self._control_starts.sub("\\g<0>\u200b", value) if isinstance(value, str) else value

    def _check_settings(self) -> None:
        """Raise LaunchError for an unknown processor setting, which the library would only log."""
        parts = (getattr(self._library, name, None) for name in ("image_processor", "video_processor"))
        known = {
            name
            for part in parts
            for name in getattr(getattr(part, "valid_kwargs", 0), "__annotations__", ())
        }
        if name := min(self._settings.keys() - (known - _OURS), default=None):
            raise LaunchError(
                f"The model's processor has no setting {name}.", suggest(name, sorted(known - _OURS))
            )


def _metadata(clip: videos.Clip) -> Any:
    width, height = clip.frames[0].size
    return VideoMetadata(
        clip.num_frames,
        clip.fps,
        width,
        height,
        clip.num_frames / clip.fps,
        frames_indices=list(clip.indexes),
    )
