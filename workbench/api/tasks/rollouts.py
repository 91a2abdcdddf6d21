"""Generate the completions that TRL's GRPOTrainer asks a `rollout_func` for."""

from typing import Any

from msgspec.structs import replace

from workbench.api.deployment import Deployment
from workbench.api.inputs.requests import prepare_completion
from workbench.api.stream import raise_unless_finished
from workbench.api.tasks.scoring import run_each
from workbench.types.errors import InputError
from workbench.types.events import Delta, Event, Token

_NEUTRAL = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
}  # in place of the model's own defaults
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "eos_token_id": "stop_token_ids"}


def rollouts(deployment: Deployment, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
    deployment.check_takes_requests()
    live_model = deployment.live_model
    if not (
        live_model
        and not deployment.plan.adapter
        and any(own is live_model.base for own in trainer.model.modules())
    ):
        raise InputError(
            f"{deployment.name} does not share the weights of this trainer's model, "
            f"so its rollouts would be stale.",
            "Launch the object that is trained: workbench.launch(model, tokenizer=tokenizer)",
        )
    prompt_ids, options = [_tokenize(prompt, trainer) for prompt in prompts], _options_of(trainer)
    requests = [
        replace(
            prepare_completion(token_ids, options | {"seed": seed}, origin="rollout").request,
            has_tempered_logprobs=True,
        )
        for token_ids, seed in zip(prompt_ids, _seeds(len(prompts)), strict=True)
    ]
    with deployment.unpaused():
        replies = run_each(deployment, requests, _tokens_in, window=2 * deployment.plan.max_batch)
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": [[token.id for token in reply] for reply in replies],
        "logprobs": [[token.logprob for token in reply] for reply in replies],
    }


def _seeds(count: int) -> list[int]:
    """Draw from torch's generator, which the trainer seeds and keeps in its checkpoints."""
    import torch

    return list(torch.randint(2**62, (count,)).tolist())


def _tokenize(prompt: Any, trainer: Any) -> list[int]:
    """Tokenize as the trainer does, since it computes its loss on these very tokens."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    parts = (
        part for message in prompt if isinstance(message.get("content"), list) for part in message["content"]
    )
    if any(part.get("type") != "text" for part in parts):
        raise InputError("rollouts takes only text, and a prompt has an image.", "Leave out rollout_func.")
    encoded = tokenizer.apply_chat_template(
        prompt,
        tools=getattr(trainer, "tools", None) or None,
        chat_template=getattr(trainer, "chat_template", None),
        add_generation_prompt=True,
        return_dict=True,
        **getattr(trainer, "chat_template_kwargs", None) or {},
    )
    return list(encoded["input_ids"])


def _options_of(trainer: Any) -> dict[str, Any]:
    args, tokenizer = trainer.args, getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    options = {name: getattr(args, name, None) or neutral for name, neutral in _NEUTRAL.items()}
    options |= {
        "temperature": args.temperature,
        "max_tokens": args.max_completion_length,
        "stop_token_ids": getattr(trainer, "eos_token_ids", None) or tokenizer.eos_token_id,
        "ignore_eos": True,  # the trainer's end tokens count, and no others
        "logprobs": 0,
    }
    return options | {
        _RENAMED.get(name, name): value for name, value in (args.generation_kwargs or {}).items()
    }


def _tokens_in(events: list[Event]) -> list[Token]:
    raise_unless_finished(events[-1])
    return [token for event in events if isinstance(event, Delta) for token in event.tokens]
