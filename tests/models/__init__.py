"""These tests run real models on the real runners, and compare them with their libraries."""
