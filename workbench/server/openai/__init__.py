"""These routes speak OpenAI's protocols, and the rerank protocol beside them."""
