"""The dashboard turns an engine's snapshot into state to draw. Its size is bounded, whatever the load."""
