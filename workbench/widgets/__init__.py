"""These are the live panels. Python holds their state, and the modules in static/ draw it."""
