"""Engines report here, and every view of an engine reads from here."""
