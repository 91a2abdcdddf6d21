"""`workbench.inspect` opens the token inspector."""

import math
from html import escape
from typing import TYPE_CHECKING, Any, Unpack

from msgspec.structs import replace

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.inputs import media
from workbench.api.inputs.arguments import SamplingOptions
from workbench.api.inputs.prompts import to_messages, to_text
from workbench.api.inputs.requests import prepare_chat, prepare_completion
from workbench.api.inputs.steering import Steering
from workbench.api.model import Model, Prompt
from workbench.api.reply import Reply
from workbench.api.tasks.branches import ORIGIN, Branch
from workbench.api.tasks.lens import check_has_lens
from workbench.render.cards import card
from workbench.render.page import Bundle
from workbench.types.checking import check_options
from workbench.types.errors import InputError
from workbench.types.events import Token
from workbench.types.options import Sampling
from workbench.types.token_texts import token_rows
from workbench.widgets import assets
from workbench.widgets.branch_set import BranchSet, footer_of, texts_of
from workbench.widgets.lens_view import LensView
from workbench.widgets.model_panel import ModelPanel
from workbench.widgets.panel import require_notebook
from workbench.widgets.updates import PanelState

if TYPE_CHECKING:
    import pandas as pd

_DEFAULTS = {"max_tokens": 200, "logprobs": 5}


class InspectorPanel(ModelPanel):
    """An InspectorPanel shows a reply's tokens and their alternatives. `workbench.inspect` returns one.

    `text` and `tokens` are those of the branch that is shown. They wait until it has ended, unless the model
    is paused.
    """

    _esm = assets.script("inspector.js")
    _css = assets.styles("inspector.css", "lens.css")
    _is_for_generators = True

    def __init__(
        self,
        deployment: Deployment,
        prompt: object,
        score: str,
        system: object,
        options: dict[str, Any],
        lens: bool = False,
    ) -> None:
        self._picked, self._system, self._options = deployment, system, options
        self._branches, self._lens = BranchSet(), LensView() if lens else None
        self._messages = None if isinstance(prompt, str | Reply | None) else prompt
        typed = to_messages(prompt)[-1].text if self._messages is not None else str(prompt or "")
        if prompt or score:
            self._start(typed, score)
        super().__init__(deployment)

    @property
    def text(self) -> str:
        """Return the text of the branch that is shown."""
        return branch.text if (branch := self._ended_branch()) else ""

    @property
    def tokens(self) -> "pd.DataFrame":
        """Return the shown branch as a DataFrame of `token`, `logprob` and `alternatives`."""
        import pandas as pd

        rows = token_rows(list(branch.tokens)) if (branch := self._ended_branch()) else []
        return pd.DataFrame(rows, columns=["token", "logprob", "alternatives"]).astype({"logprob": float})

    def close(self) -> None:
        """Cancel all running branches, and remove the live panel. Its static copy stays."""
        if hasattr(self, "_branches"):
            self._branches.cancel()
        super().close()

    def _ended_branch(self) -> Branch | None:
        if branch := self._branches.current:
            branch.wait()
        return branch

    def _handle(self, command: dict[str, Any]) -> None:
        match command:
            case {"do": "start", "prompt": str(prompt), "score": str(score)}:
                self._start(prompt, score)
            case {"do": "lens"} if self._lens:
                self._lens.choose(command)
            case _:
                self._branches.handle(command)
                super()._handle(command)

    def _start(self, typed: str, score: str) -> None:
        """Start a new branch. Given a list of messages, `typed` replaces the last one's text."""
        deployment, prompt = self._deployment, self._messages
        is_chat = (
            self._system is not None or prompt is not None or running.purpose_of(self._options) == "media"
        )
        if is_chat or (typed and deployment.can_chat):
            request = prepare_chat(prompt or typed, self._options, system=self._system, origin=ORIGIN).request
            assert request.is_chat
            if (last := request.messages[-1]).text != typed:
                last = replace(
                    last, content="".join(item.mark for item in last.media) + to_text(typed, "prompt")
                )
            request = request.with_prompt(last)
        else:
            request = prepare_completion(typed, self._options, origin=ORIGIN).request
        branch = (
            Branch.scoring(deployment, request, to_text(score, "score"))
            if score
            else Branch.generating(deployment, request)
        )
        self._branches.add(branch, {"prompt": typed, "score": score})

    def _build(self) -> PanelState:
        return self._branches.state() | (self._lens.state(self._branches.current) if self._lens else {})

    def _static(self) -> Bundle:
        title, shown = f"Tokens of {self._picked.name}", self._branches.shown
        if shown is None:
            return card(title, "saved", {}, [])
        branch, prompt = self._branches.all[shown], self._branches.forms[shown]["prompt"]
        tokens = list(branch.tokens)
        spans = "".join(
            f'<span style="background-color:{_tint(token)}">{escape(text)}</span>'
            for token, text in zip(tokens, texts_of(tokens), strict=True)
        )
        html = (
            f'<div class="wb-muted" style="margin-top:8px;white-space:pre-wrap">{escape(prompt)}</div>'
            f'<div style="margin:8px 0;white-space:pre-wrap">{spans}</div>'
            f'<div class="wb-label">Stronger colour is less likely · {escape(footer_of(branch))}</div>'
        )
        notes = [branch.error] if branch.error else []
        saved = card(
            f"Tokens of {branch.deployment.name}",
            "saved",
            {},
            notes,
            more_html=html,
        )
        return saved | {
            "text/plain": "\n".join(
                filter(None, (saved["text/plain"], prompt, branch.text, footer_of(branch)))
            )
        }


def _tint(token: Token) -> str:
    return f"rgba(230,159,0,{0.65 * (1 - math.exp(min(0, token.logprob or 0))):.2f})"


def inspect(
    prompt: Prompt | None = None,
    *,
    model: str | Model | None = None,
    score: str | Reply | None = None,
    system: str | None = None,
    images: Any = None,
    videos: Any = None,
    steer: Steering | None = None,
    lens: bool = False,
    **options: Unpack[SamplingOptions],
) -> InspectorPanel:
    """Show a reply in a notebook as tokens colored by probability. Clicking an alternative branches off.

    Args:
        prompt: A text or a list of messages, as for `Model.ask`. Without one, type it into the panel.
        model: A `Model`, its name, or a unique prefix of that. By default, the latest that can chat.
        score: A text to score and show in place of the model's reply, with its perplexity.
        system: The system prompt.
        images: Images for a vision model, as for `Model.ask`.
        videos: Videos for a vision model, as for `Model.ask`.
        steer: A `Steering` to generate and to score under.
        lens: Also show what each layer would predict at each token, and what a head attends to.
        **options: The sampling options of `Model.ask`. `logprobs` is the number of alternatives, from 1 to 20
            and by default 5. `max_tokens` is by default 200.

    Returns:
        The panel. Make it a cell's last expression, or pass it to `display`. Its `text` and `tokens` are
        those of the branch that is shown.

    Raises:
        WorkbenchError: An argument is wrong, no such model is running, or this is not a notebook.

    Example:
        >>> workbench.inspect("Open a detective story set on the Moon.")
        >>> workbench.inspect("What is the capital of France?", score="Paris.")
    """
    settings: dict[str, Any] = _DEFAULTS | {
        name: value for name, value in options.items() if value is not None
    }
    if not check_options(Sampling, settings).num_alternatives:
        raise InputError("logprobs must be a number from 1 to 20 here.", option="logprobs")
    require_notebook()
    text = "" if score is None else to_text(score, "score")
    media_items = {
        "images": media.to_media_list(images, "image"),
        "videos": media.to_media_list(videos, "video"),
    }
    settings |= {name: items for name, items in media_items.items() if items}
    deployment = running.find(model, running.purpose_of(settings))
    if lens:
        check_has_lens(deployment)
    return InspectorPanel(deployment, prompt, text, system, settings | {"steer": steer}, lens)
