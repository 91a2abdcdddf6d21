"""LiveOutput is a cell output that is rewritten in place."""

from uuid import uuid4

from workbench.render.page import Bundle


class LiveOutput:
    """A LiveOutput uses display updates, so a saved notebook holds only its last state and no widget."""

    def __init__(self) -> None:
        self._id = uuid4().hex
        self._shown: Bundle | None = None

    @property
    def is_shown(self) -> bool:
        return self._shown is not None

    def show(self, content: Bundle) -> None:
        from IPython.display import display

        if content != self._shown:
            display(content, raw=True, display_id=self._id, update=self._shown is not None)
            self._shown = content
