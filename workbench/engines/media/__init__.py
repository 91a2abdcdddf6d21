"""Decode images and videos, within limits."""
