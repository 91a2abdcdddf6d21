"""The dashboard: from a moment of an engine to what is drawn. Its size is bounded, whatever the load."""
