"""`workbench.evaluate` checks all its variants, runs them as one job, and scores them."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, Unpack

from workbench.api import running
from workbench.api.commands.compare import labelled_variations
from workbench.api.deployment import Deployment
from workbench.api.inputs.arguments import TableOptions
from workbench.api.model import Model, Table, Template
from workbench.api.tasks.table.prompts import Prompts
from workbench.api.tasks.table.tables import table_of
from workbench.api.tasks.table.task import Task
from workbench.evaluation import divergence
from workbench.evaluation.gold import Gold, Metric
from workbench.evaluation.judging import Judged, by_gold, by_reference
from workbench.evaluation.recorded import RecordedPrompts, RecordedTask
from workbench.evaluation.result import Evaluation
from workbench.evaluation.variants import Variant, run_all
from workbench.render.labels import short_labels
from workbench.types.checking import refuse_unknown
from workbench.types.errors import InputError, WorkbenchError

MAX_SETTINGS = 100


def evaluate(
    data: Table,
    prompts: Mapping[str, Template] | Sequence[Template] | None = None,
    *,
    gold: str | Sequence[str] | Mapping[str, str] | None = None,
    models: str | Model | Sequence[str | Model] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    metric: Metric | None = None,
    reference: str | Model | None = None,
    **options: Unpack[TableOptions],
) -> Evaluation:
    """Run prompts by models by settings over a table, and score each by gold labels or a reference.

    Answers are remembered, so after an interrupt, or with one more prompt, only the rest is computed.

    Args:
        data: A table, as for `Model.map`. Without `prompts`, recorded calls: a traffic log, a batch file, a
            list of bodies or rows of `Endpoint.requests`.
        prompts: The templates to compare, by their names. Each is a text or a list of messages.
        gold: The column of right answers. Rows without one are left out. With a `schema`, a column of
            objects, the columns that are named as its fields, or a mapping of fields to columns.
        models: A `Model`, its name, or a list of them. By default the latest, or with a `reference`, all
            others.
        vary: Options of `Model.map` and the values to try, such as `{"temperature": [0, 1]}`.
        metric: A function of an answer and its gold label that returns a number, the higher the better. By
            default, exact match, ignoring case and outer spaces; with a `schema`, for each field.
        reference: A model whose answers the others should give, such as the one before quantizing or tuning.
        **options: Any option of `Model.map` but `name` and `n`. A `checkpoint` keeps the answers on disk.

    Returns:
        An `Evaluation`, with a `summary` of each variant and a `frame` of each answer.

    Raises:
        WorkbenchError: An argument is wrong, a gold label is not among the choices, or an error affects every
            row.

    Example:
        >>> prompts = {"short": "Topic? {review}", "long": "What is this review about? {review}"}
        >>> workbench.evaluate(df, prompts, gold="topic", choices=["price", "quality"]).summary
    """
    _check_purpose(prompts, gold, reference, metric)
    original = None if reference is None else running.find(reference, "generate")
    deployments = _find_models(models, original)
    settings = labelled_variations(vary, options, MAX_SETTINGS)
    refuse_unknown([*options, *settings[0][0]], TableOptions.__optional_keys__, " for an evaluation")
    rows = _Rows(data, prompts, gold, original)
    variants, references = [], dict[Variant, Variant]()
    for (name, template), (setting, label) in product(rows.templates.items(), settings):
        given = {key: value for key, value in (options | setting).items() if value is not None}
        shown = [name] if len(rows.templates) > 1 else []
        own = (
            rows.variant(original, name, template, setting, given, [*shown, original.name, label])
            if original
            else None
        )
        for deployment in deployments:
            words = [*shown, deployment.name if deployments[1:] or not (shown or label) else "", label]
            variants.append(variant := rows.variant(deployment, name, template, setting, given, words))
            if rows.gold and not metric:
                rows.gold.by_field(variant.job._columns)  # which checks the labels
            if own:
                references[variant], own.task.keeps_token_ids = own, True
    # Each model's variants are adjacent, so that they share its batch and its cache.
    run_all(
        [
            *dict.fromkeys(references.values()),
            *sorted(variants, key=lambda own: deployments.index(own.deployment)),
        ]
    )
    return _score(variants, references, rows, metric)


class _Rows:
    """_Rows holds the rows that are evaluated, and the templates that ask them."""

    def __init__(self, data: object, prompts: object, gold: object, reference: Deployment | None) -> None:
        self.gold: Gold | None = None
        self.notes: list[str] = []
        self.num_left_out = 0
        self._recorded = RecordedPrompts(data, reference) if prompts is None and reference else None
        if self._recorded is not None:
            self.templates: dict[str, object] = {"recorded": None}
            self.notes += filter(None, [self._recorded.note])
            return
        self.templates, self._table = _named(prompts), table_of(data)
        if not len(self._table.index):
            raise InputError("The data has no rows.", option="data")
        if gold is not None:
            self.gold = Gold(self._table, gold)
            self.num_left_out = len(self._table.index) - len(self.gold.rows)
            self._table = self._table.take(self.gold.rows)
        if self.num_left_out:
            self.notes.append(f"Rows without a gold label are left out: {self.num_left_out:,}.")

    def variant(
        self,
        deployment: Deployment,
        name: str,
        template: object,
        setting: dict[str, Any],
        options: dict[str, Any],
        words: list[str],
    ) -> Variant:
        deployment.check_takes_requests()
        deployment.check_can_wait()
        names, label = {"prompt": name, "model": deployment.name} | setting, ", ".join(filter(None, words))
        if self._recorded is not None:
            return Variant(
                names, label, deployment, self._recorded, RecordedTask(deployment, options, self._recorded)
            )
        try:
            prompts = Prompts(self._table, template, options)
        except InputError as error:
            raise InputError(
                f"The prompt {name!r}: {error.cause}", error.remedy, option=error.option
            ) from None
        return Variant(names, label, deployment, prompts, Task(deployment, options))


def _check_purpose(prompts: object, gold: object, reference: object, metric: object) -> None:
    if gold is None and reference is None:
        raise InputError(
            "There is nothing to score the answers by.",
            "Name the column of gold labels, or a reference model.",
            option="gold",
        )
    if prompts is None and gold is not None:
        raise InputError(
            "A table needs prompts.", 'Give them by name, as {"short": "Topic? {review}"}.', option="prompts"
        )
    if metric is not None and not callable(metric):
        raise InputError("metric must be a function of an answer and its gold label.", option="metric")


def _find_models(given: object, reference: Deployment | None) -> list[Deployment]:
    if given is not None or reference is None:
        return running.find_several(given, "generate")
    if others := [
        own for own in running.deployments() if own.generates and own.takes_requests and own is not reference
    ]:
        return others
    raise InputError(
        f"No other model is running to compare with {reference.name}.", "Launch one.", option="models"
    )


def _named(prompts: object) -> dict[str, object]:
    if isinstance(prompts, Mapping) and prompts:
        return {str(name): template for name, template in prompts.items()}
    is_list = isinstance(prompts, list | tuple) and prompts and not isinstance(prompts[0], Mapping)
    templates = list(prompts) if is_list and isinstance(prompts, list | tuple) else [prompts]
    labels = short_labels([" ".join(str(template).split()) for template in templates])
    is_plain = all(isinstance(own, str) for own in templates) and len(set(labels)) == len(labels)
    return {
        label if is_plain else f"prompt {at}": own
        for at, (label, own) in enumerate(zip(labels, templates, strict=True), 1)
    }


def _score(
    variants: list[Variant], references: dict[Variant, Variant], rows: _Rows, metric: Metric | None
) -> Evaluation:
    originals, count = set(references.values()), variants[0].job.num_rows
    answered = [row for row in range(count) if all(own.results[row].text is not None for own in originals)]
    if not answered:
        raise WorkbenchError(
            f"The reference answered no row. "
            f"{next(r.error for own in originals for r in own.results if r.error)}"
        )
    if len(answered) < count and not rows.gold:
        rows.num_left_out = count - len(answered)
        rows.notes.append(f"Rows that the reference failed on are left out: {rows.num_left_out:,}.")
    judged: list[Judged] = []
    for variant in variants:
        reference = references.get(variant)
        judged.append(
            own := by_gold(variant, rows.gold, metric)
            if rows.gold
            else by_reference(variant, references[variant], answered, metric)
        )
        if reference:
            own.compare_with(reference)
            if why := divergence.obstacle(reference.deployment, variant.deployment):
                rows.notes.append(why)
            else:
                own.divergences = divergence.divergences(reference, variant, own.rows)
    return Evaluation(judged, rows.num_left_out, list(dict.fromkeys(rows.notes)))
