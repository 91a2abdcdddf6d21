"""Answer one prompt in a cell, with any conversation and any parts of the notebook before it."""

from collections.abc import Collection
from typing import Any

from workbench.api import running
from workbench.api.inputs import media
from workbench.api.inputs.requests import PreparedRequest, prepare_chat
from workbench.api.reply import Reply
from workbench.api.tasks.tool_loop import ToolLoop
from workbench.kernel_ext.cell_chats import with_system
from workbench.kernel_ext.context import Context
from workbench.kernel_ext.notebook import Notebook
from workbench.kernel_ext.output import filled_note
from workbench.kernel_ext.streaming import stream_into_cell


def reply_in_cell(
    notebook: Notebook,
    prompt: str,
    context: Context,
    filled: Collection[str] = (),
    *,
    can_copy_code: bool = False,
    model: str | None = None,
    system: str | None = None,
    chat: str | None = None,
    cells: str | None = None,
    **options: Any,
) -> Reply:
    cell = notebook.history.current
    earlier = [] if chat is None else notebook.chats.before(chat, cell)
    if cells is not None:
        context.add_cells(notebook.history, cells)
    attached = [
        *media.to_media_list(options.pop("images", None), "image"),
        *media.to_media_list(options.pop("videos", None), "video"),
    ]

    def question(before: str) -> dict[str, Any]:
        parts = [
            {"type": f"{item.kind}_url", f"{item.kind}_url": {"url": media.data_url(item)}}
            if chat
            else {"type": item.kind, item.kind: item}
            for item in attached
        ]
        return {
            "role": "user",
            "content": [*parts, {"type": "text", "text": before + prompt}] if parts else before + prompt,
        }

    def prepare(before: str) -> PreparedRequest:
        return prepare_chat([*with_system(earlier, system), question(before)], options, origin="cell")

    prepared = prepare("")
    deployment = running.find(model, "media" if prepared.request.media else "chat")
    deployment.check_can_wait()
    before = context.fitted(deployment, prepare) if context.sections else ""
    tool_loop = ToolLoop(deployment, prepare(before) if before else prepared)
    reply = stream_into_cell(tool_loop, deployment, filled_note(filled), can_copy_code=can_copy_code)
    if chat is not None and reply.finish_reason != "cancelled":
        notebook.chats.add(chat, cell, earlier, system, [question(before), *reply.messages])
    return reply
