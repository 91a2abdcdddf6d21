"""A Notebook is what the commands that need it know of one shell."""

from typing import Any

from workbench.kernel_ext.cell_chats import CellChats
from workbench.kernel_ext.cell_history import CellHistory


class Notebook:
    """A Notebook holds a shell's variables, its cells so far, and the turns that they wrote."""

    def __init__(self, shell: Any) -> None:
        self.namespace = shell.user_ns
        self.history, self.chats = CellHistory(shell), CellChats(shell.user_ns)

    @classmethod
    def of(cls, shell: Any) -> "Notebook":
        """Return the shell's own, which outlives a reload of the extension."""
        if not hasattr(shell, "_workbench_notebook"):
            shell._workbench_notebook = cls(shell)
        notebook: Notebook = shell._workbench_notebook
        return notebook
