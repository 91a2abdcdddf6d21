"""This module writes tiny vision models with their processors. `generate` is their yardstick."""

import torch
import transformers as hf

from tests.support import arriving_together, held_blocks, tiny
from tests.support.drawing import noise
from tests.support.library import Library
from workbench.api.stream import Stream

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": True}
_TEXT = tiny.FAMILIES["llama"][1] | {
    "vocab_size": 320,
    "bos_token_id": None,
    "eos_token_id": tiny.END,
    "pad_token_id": tiny.END,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "initializer_range": 0.2}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_VIT = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 48, "patch_size": 8}
QWEN3_VIT = _QWEN_VIT | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _AXES["rope_parameters"] | {"partial_rotary_factor": 1.0},
    "partial_rotary_factor": 1.0,
}


def _template(image, video=""):
    """Return a chat template that reads only parts, as most do."""
    parts = (
        "{% for p in m.content if p is mapping %}"
        "{% if p.type == 'text' %}{{ p.text }}{% elif m.role == 'user' %}"
        f"{{{{ '{image}' if p.type == 'image' else '{video}' }}}}{{% endif %}}{{% endfor %}}"
    )
    return tiny.TEMPLATE.replace("{{ m.content }}", parts)


def _tokenizer(*controls, **named):
    core = tiny.byte_tokenizer().backend_tokenizer
    core.add_special_tokens([*controls, *named.values()])
    end = tiny.SPECIALS[tiny.END]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=end, pad_token=end, extra_special_tokens=named
    )


def _idefics3():
    tiles = (f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
    tokenizer = _tokenizer(
        "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles
    )
    images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=_template("<image>"))
    vision = _VIT | {"image_size": 32, "patch_size": 4}
    return processor, hf.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=vision,
        image_token_id=processor.image_token_id,
        pad_token_id=tiny.END,
    )


def _llava():
    from tokenizers.processors import TemplateProcessing

    tokenizer = _tokenizer("<s>", image_token="<image>")  # with a start token that its template lacks
    start = ("<s>", tokenizer.convert_tokens_to_ids("<s>"))
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[start])
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 48}, crop_size=48)
    processor = hf.LlavaProcessor(
        images, tokenizer, 8, "default", _template("<image>"), num_additional_image_tokens=1
    )
    return processor, hf.LlavaConfig(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_VIT | {"model_type": "clip_vision_model", "image_size": 48, "patch_size": 8},
        image_token_index=tokenizer.image_token_id,
    )


def _gemma3():
    tokenizer = _tokenizer(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    images = hf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    layers = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
    return hf.Gemma3Processor(images, tokenizer, _template("<boi>"), image_seq_length=36), hf.Gemma3Config(
        text_config=_TEXT | layers | {"head_dim": 16, "query_pre_attn_scalar": 8},
        vision_config=_VIT | {"image_size": 48, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=36,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )


def qwen_config(kind, text, vision):
    start, end = "<|vision_start|>", "<|vision_end|>"
    tokenizer = _tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token=start,
        vision_end_token=end,
    )
    ids = {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id")
        for name in ("image", "video", "vision_start", "vision_end")
    }
    config = kind(text_config=_TEXT | _AXES | text, vision_config=vision, **ids)
    return tokenizer, _template(f"{start}<|image_pad|>{end}", f"{start}<|video_pad|>{end}"), config


def _qwen(kind, processor, videos, text, vision):
    tokenizer, template, config = qwen_config(kind, text, _QWEN_VIT | vision)
    sizes = {"patch_size": 8, "size": {"shortest_edge": 32**2, "longest_edge": 128**2}}
    return processor(
        hf.Qwen2VLImageProcessor(**sizes), tokenizer, videos(**sizes), chat_template=template
    ), config


def _minicpm():
    names = (
        "image",
        "video",
        "image_start",
        "image_end",
        "slice_start",
        "slice_end",
        "image_id_start",
        "image_id_end",
    )
    tokenizer = _tokenizer(**{f"{name}_token": f"<{name}>" for name in names})
    sizes = {"scale_resolution": 64, "patch_size": 4, "max_slice_nums": 2}
    images, videos = hf.MiniCPMV4_6ImageProcessor(**sizes), hf.MiniCPMV4_6VideoProcessor(**sizes)
    return hf.MiniCPMV4_6Processor(
        images, videos, tokenizer, _template("<image>", "<video>")
    ), hf.MiniCPMV4_6Config(
        text_config=_TEXT | _HYBRID | {"model_type": "qwen3_5_text"},
        vision_config=_VIT | {"image_size": 64, "patch_size": 4},
        insert_layer_id=0,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
    )


def _onevision():
    tokenizer, grids = (
        _tokenizer(image_token="<image>", video_token="<video>"),
        [[32, 32], [32, 64], [64, 32]],
    )
    size = {"height": 32, "width": 32}
    images, videos = (
        hf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids),
        hf.LlavaOnevisionVideoProcessor(size=size),
    )
    processor = hf.LlavaOnevisionProcessor(
        images, tokenizer, videos, 16, "full", _template("<image>", "<video>")
    )
    return processor, hf.LlavaOnevisionConfig(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=_VIT
        | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8, "vision_use_head": False},
        image_grid_pinpoints=grids,
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
    )


def _glm():
    ends = {
        f"{kind}_{end}": f"<|{word}_of_{kind}|>"
        for kind in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    }
    tokenizer = _tokenizer(*ends.values(), image_token="<|image|>", video_token="<|video|>")
    spellings = ends | {"image": "<|image|>", "video": "<|video|>"}
    template = _template(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")))
    sizes = {"patch_size": 8, "size": {"shortest_edge": 32**2, "longest_edge": 256**2}}
    processor = hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(**sizes), tokenizer, hf.Glm4vVideoProcessor(**sizes), template
    )
    return processor, hf.Glm4vConfig(
        text_config=_TEXT | {"rope_parameters": _HYBRID["rope_parameters"]},
        vision_config=_QWEN_VIT | {"image_size": 64},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(text) for name, text in spellings.items()},
    )


def _gemma4():
    tokenizer = _tokenizer(
        "<|video|>",
        **{f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")},
    )
    sizes = {"patch_size": 4, "max_soft_tokens": 70}
    images, videos = hf.Gemma4ImageProcessor(**sizes), hf.Gemma4VideoProcessor(**sizes)
    processor = hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(), images, tokenizer, videos, _template("<image>", "<|video|>")
    )
    layers = {
        "sliding_window": 100,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
    }
    return processor, hf.Gemma4Config(
        text_config=_TEXT
        | layers
        | {"head_dim": 16, "global_head_dim": 16, "use_bidirectional_attention": "vision"},
        vision_config=_VIT
        | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 256},
        audio_config=None,
        video_token_id=processor.video_token_id,
        **{
            f"{name}_token_id": getattr(tokenizer, f"{name}_token_id")
            for name in ("image", "audio", "boi", "eoi")
        },
    )


FAMILIES = {
    "idefics3": _idefics3,
    "llava": _llava,
    "gemma3": _gemma3,  # an image's tokens attend in both directions
    "qwen2.5-vl": lambda: _qwen(
        hf.Qwen2_5_VLConfig,
        hf.Qwen2_5_VLProcessor,
        hf.Qwen2VLVideoProcessor,
        {},
        {"window_size": 32, "fullatt_block_indexes": [1]},
    ),
    "qwen3-vl": lambda: _qwen(  # features also enter its deeper layers
        hf.Qwen3VLConfig,
        hf.Qwen3VLProcessor,
        hf.Qwen3VLVideoProcessor,
        {"head_dim": 8},
        QWEN3_VIT,
    ),
    "qwen3.5": lambda: _qwen(
        hf.Qwen3_5Config,
        hf.Qwen3VLProcessor,
        hf.Qwen3VLVideoProcessor,
        _HYBRID,
        {"num_position_embeddings": 64},
    ),
    "minicpm-v": _minicpm,
    "onevision": _onevision,  # it tiles an image only if that is alone
    "glm-4v": _glm,  # a video's placeholders are those of images
    "gemma4": _gemma4,  # as Gemma 3, but only in its sliding layers
}


def save_model(config, folder):
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 2 and "lm_head" not in name:  # or an image would hardly change the answer
                parameter.normal_(std=0.2)
    model.to(torch.bfloat16).save_pretrained(folder)


def save(family, folder):
    processor, config = FAMILIES[family]()
    save_model(config, folder)
    processor.save_pretrained(folder)
    return folder


def user(*pieces):
    """Return a message in the form that both we and the library take."""
    kinds = {str: "text", list: "video"}
    return {
        "role": "user",
        "content": [{"type": (kind := kinds.get(type(p), "image")), kind: p} for p in pieces],
    }


def said(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


class VisionLibrary(Library):
    def __init__(self, source, **settings):
        self.model = hf.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        self.processor, self.settings = hf.AutoProcessor.from_pretrained(source), settings
        self._known = {}

    def check(self, messages, reply, **settings):
        inputs = self.processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=self.settings | settings,
        )
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        key = (repr(messages), len(reply.token_ids))
        if key not in self._known:
            self._known[key] = (self.run(inputs, len(reply.token_ids)), messages)  # or an address could recur
        self.compare(reply, *self._known[key][0])


def start(model, messages, num_tokens):
    return model._deployment.chat(messages, GREEDY | {"max_tokens": num_tokens}, origin="python")


def ask_together(model, chats, num_tokens):
    """Their images must have been encoded before, or they could not start in one step."""
    with arriving_together(model, len(chats)):
        streams = [start(model, messages, num_tokens) for messages in chats]
    return [Stream(stream).reply for stream in streams]


def check_every_way(launch, folder, cache):
    """Check images alone, across turns, and mixed with text in a cache so small that they are preempted."""
    model, library = launch(folder, max_step_tokens=24, kv_tokens=400), VisionLibrary(folder)
    assert model._deployment.info.vision_error is None, model.logs()
    assert model._deployment.info.cache == cache
    first, second, tall = noise(1), noise(2), noise(3, (48, 96))
    chats = [
        [user(first, "What is it?")],
        [user(second, "What is it?")],
        [user("Only words, and no image.")],
        [user(first, "What is it?"), said("A thing."), user("And ", tall, " beside it?")],
    ]
    replies = [Stream(start(model, messages, 12)).reply for messages in chats]
    for messages, reply in zip(chats, replies, strict=True):
        library.check(messages, reply)
    assert abs(replies[0].tokens.logprob - replies[1].tokens.logprob).max() > 0.05
    assert replies[1].usage.cached_tokens == 0  # its tokens are the first one's, and its image is not
    assert (replies[3].usage.cached_tokens > 0) == (
        cache == "paged" and "onevision" not in library.model.config.model_type
    )

    chats.append([user("Compare ", second, first)])
    for messages, reply in zip(chats, ask_together(model, chats, 60), strict=True):
        library.check(messages, reply)
    assert model.steps().num_requests.max() >= 3
    assert model.requests().num_preemptions.sum() > 0
    assert held_blocks(model) == []
    return model, library
