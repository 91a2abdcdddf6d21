"""Every process that Workbench starts has its main function here, in the module named for its role."""

import importlib
import sys


def main() -> None:
    """Run the role that the first argument names. Only that role's module is imported."""
    importlib.import_module(f"{__name__}.{sys.argv.pop(1)}").main()
