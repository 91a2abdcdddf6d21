"""Live panels. Python holds their state; static/ holds the modules that draw it."""
