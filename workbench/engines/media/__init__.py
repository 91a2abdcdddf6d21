"""Decode pictures and videos, within limits."""
