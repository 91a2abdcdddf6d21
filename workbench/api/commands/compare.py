"""`workbench.compare` sends one prompt to several models or settings."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, Unpack

from workbench.api import running
from workbench.api.deployment import Deployment
from workbench.api.inputs.arguments import ChatOptions
from workbench.api.inputs.requests import PreparedRequest, prepare_chat
from workbench.api.model import Model, Prompt
from workbench.api.reply import Reply, summary
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.render.compare import Column, comparison_bundle
from workbench.render.labels import short_labels
from workbench.render.live import LiveOutput
from workbench.render.page import Bundle, in_notebook
from workbench.types.checking import plain
from workbench.types.errors import InputError, WorkbenchError
from workbench.types.events import Delta, Event, Failed, Finished, Usage, rounds_of, tokens_per_second

if TYPE_CHECKING:
    import pandas as pd

MAX_ANSWERS = 16
_INTERVAL_S = 0.1
_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


@dataclass
class _Entry:
    """An entry is one model with one combination of settings: a row of the result, and a column on screen."""

    deployment: Deployment
    settings: dict[str, Any]
    label: str  # of the settings
    prepared: PreparedRequest
    tool_loop: ToolLoop | None = None
    refusal: str = ""

    @property
    def events(self) -> list[Event]:
        return self.tool_loop.events.read(0, timeout=0) if self.tool_loop else []

    @property
    def has_ended(self) -> bool:
        return self.tool_loop.events.ended if self.tool_loop else bool(self.refusal)

    def start(self) -> None:
        """Submit the request, unless that was tried already. A refusal becomes this entry's error."""
        if not (self.tool_loop or self.refusal):
            try:
                self.tool_loop = ToolLoop(self.deployment, self.prepared)
                self.tool_loop.run_in_background()
            except WorkbenchError as error:
                self.tool_loop, self.refusal = None, str(error)

    def row(self, events: list[Event]) -> dict[str, Any]:
        last = events[-1] if events else None
        deltas = [e for e in events if isinstance(e, Delta)]
        so_far = sum(len(delta.tokens) for delta in deltas)  # not every server streams its tokens
        usage = last.usage if isinstance(last, Finished) else Usage(completion_tokens=so_far or None)
        error = last.failure.message if isinstance(last, Failed) else self.refusal or None
        return {
            "model": self.deployment.name,
            **self.settings,
            "text": rounds_of(events)[-1].text,
            "tokens_per_s": tokens_per_second(deltas, usage),
            "first_token_s": deltas[0].elapsed_s if deltas else None,
            "latency_s": deltas[-1].elapsed_s if deltas else None,
            **{name: getattr(usage, name) for name in _COUNTS},
            "finish_reason": last.reason if isinstance(last, Finished) else "error" if error else "cancelled",
            "error": error,
        }

    def column(self, *, is_over: bool) -> Column:
        events = self.events
        row = self.row(events)
        is_live = not (is_over or self.has_ended)
        doing = (
            "writing…" if events[1:] else "reading the prompt…" if self.tool_loop else "waiting for its turn…"
        )
        doing = self.deployment.wait_note or doing
        if events and isinstance(events[-1], Finished):
            footer = summary(Reply(events), with_speed=False)
        else:
            footer = doing if is_live else ""
        return Column(
            title=self.deployment.name,
            settings=self.label,
            rounds=rounds_of(events),
            tokens_per_s=row["tokens_per_s"],
            footer=footer,
            error=row["error"] or "",
            is_live=is_live,
            is_data=self.prepared.parse is not None,
        )


class Comparison:
    """A Comparison runs the requests of one `compare` call. It checks all options before it sends any."""

    def __init__(self, prompt: object, models: object, vary: object, options: Mapping[str, object]) -> None:
        labelled = labelled_variations(vary, options, MAX_ANSWERS)
        variations = [settings for settings, _ in labelled]
        given = {name: value for each in variations for name, value in each.items() if value is not None}
        deployments = _deployments(
            models, running.purpose_of({**options, **given}), is_varied=len(variations) > 1
        )
        if (count := len(deployments) * len(variations)) < 2:
            remedy = "Name several models, or vary an option: --vary temperature=0,1"
            raise InputError("There is nothing to compare one answer with.", remedy)
        if count > MAX_ANSWERS:
            raise InputError(f"A comparison takes at most {MAX_ANSWERS} answers.", "Vary fewer values.")
        self._entries = []
        for deployment, (settings, label) in product(deployments, labelled):
            deployment.check_can_wait()
            given = {**options, **settings}
            prepared = prepare_chat(prompt, given, system=given.pop("system", None), origin="compare")
            self._entries.append(_Entry(deployment, settings, label, prepared))

    @property
    def frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame([entry.row(entry.events) for entry in self._entries])
        times = dict.fromkeys(("tokens_per_s", "first_token_s", "latency_s"), "float64")
        return frame.astype(times | dict.fromkeys(_COUNTS, "Int64"))

    def bundle(self, *, is_over: bool = True) -> Bundle:
        return comparison_bundle([entry.column(is_over=is_over) for entry in self._entries])

    def run(self, *, in_turn: bool) -> None:
        """Run every request to its end, streaming in a notebook. An interrupt keeps the partial replies."""
        output = LiveOutput() if in_notebook() else None
        try:
            while waiting := [entry for entry in self._entries if not entry.has_ended]:
                started = time.perf_counter()
                for entry in waiting[:1] if in_turn else waiting:
                    entry.start()
                if output:
                    output.show(self.bundle(is_over=False))
                time.sleep(max(_INTERVAL_S, 5 * (time.perf_counter() - started)))
        finally:
            tool_loops = [entry.tool_loop for entry in self._entries if entry.tool_loop]
            for tool_loop in tool_loops:
                tool_loop.events.cancel()
            for tool_loop in tool_loops:
                tool_loop.close()
            if output:
                output.show(self.bundle())


def labelled_variations(
    vary: object, options: Mapping[str, object], most: int
) -> list[tuple[dict[str, Any], str]]:
    """Return each combination of the values in `vary`, with its label."""
    if not isinstance(vary, Mapping | None):
        raise InputError("vary must map options to their values, as {'temperature': [0, 1]}.", option="vary")
    lists = {
        name: list(given) if isinstance(given, range) else plain(given)
        for name, given in (vary or {}).items()
    }
    for name, values in lists.items():
        if not isinstance(values, list) or not 0 < len(values) <= most:
            raise InputError(f"vary must give {name} a list of 1 to {most} values.", option="vary")
        if options.get(name) is not None:
            raise InputError(f"{name} is both set and varied.", "Keep one of the two.", option=name)
    choices: list[Any] = list(lists.values())
    if math.prod(map(len, choices)) > most:
        raise InputError(
            f"vary may give at most {most} answers to one prompt.", "Vary fewer values.", option="vary"
        )
    variations = [dict(zip(lists, values, strict=True)) for values in product(*choices)]
    return list(zip(variations, _labels(variations), strict=True))


def _labels(variations: list[dict[str, Any]]) -> list[str]:
    """Return a label for each combination of settings, which shows how its values differ from the others."""
    labels = {name: short_labels([repr(each[name]) for each in variations]) for name in variations[0]}
    found = [
        ", ".join(f"{name}={labels[name][index]}" for name in labels) for index in range(len(variations))
    ]
    if "steer" in labels and len(set(found)) < len(found):  # two vectors at one point print alike
        return [f"{number}: {label}" for number, label in enumerate(found, 1)]
    return found


def _deployments(models: object, purpose: running.Purpose, *, is_varied: bool) -> list[Deployment]:
    if models is None:
        ready = [deployment for deployment in running.deployments() if deployment.takes_requests]
        able = [d for d in ready if (d.takes_media if purpose == "media" else d.can_chat)]
        return able if able and not is_varied else [running.find(None, purpose)]
    given = [models] if isinstance(models, str | Model) else plain(models)
    if not isinstance(given, list) or not all(isinstance(item, str | Model) and item for item in given):
        raise InputError("models must be a list of models, or of their names.", option="models")
    return [running.find(item) for item in given]


def compare(
    prompt: Prompt,
    models: str | Model | Sequence[str | Model] | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    in_turn: bool = False,
    system: str | None = None,
    **options: Unpack[ChatOptions],
) -> "pd.DataFrame":
    """Send one prompt to several models or settings. A notebook shows the replies side by side.

    Args:
        prompt: A text or a list of messages, as for `Model.ask`.
        models: The models to ask: each a `Model`, its name, or a unique prefix of that. By default, every
            model that can chat (with `images` or `videos`, every one that takes them), or only the latest if
            `vary` gives several settings.
        vary: Options of `Model.ask` and the values to try, such as `{"temperature": [0, 1]}`. Every
            combination runs on every model.
        in_turn: Run the requests one after the other, so that each has the machine to itself. By default they
            run at once, which lowers each one's speed.
        system: The system prompt.
        **options: Any other option of `Model.ask`, for all requests.

    Returns:
        A DataFrame with a row for each reply, and the columns `model`, the varied options, `text`,
        `tokens_per_s`, `first_token_s`, `latency_s`, `prompt_tokens`, `cached_tokens`, `completion_tokens`,
        `finish_reason` and `error`. A request that fails fills in `error`, and spares the others.

    Raises:
        WorkbenchError: An argument is wrong, a model is not running, or there would be fewer than 2 or more
            than 16 replies.

    Example:
        >>> table = workbench.compare("Name a color.", vary={"temperature": [0, 1]})
        >>> table[["temperature", "text"]]
    """
    comparison = Comparison(prompt, models, vary, {"system": system, **options})
    comparison.run(in_turn=in_turn)
    return comparison.frame
