"""Every process that Workbench starts has its main function here."""
