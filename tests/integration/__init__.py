"""These tests cover all that lies above the runner, on the scripted engine."""
