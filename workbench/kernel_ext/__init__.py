"""This package implements the %llm magic: its parsing, its tab completion and its cell output."""
