"""Another host runs a role from its own installation, by way of `python -m`."""

from workbench.entrypoints import main

main()
