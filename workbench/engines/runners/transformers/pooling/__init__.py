"""Embedding and reranking models run here."""
