"""These modules run GGUF models through the low-level calls of llama-cpp-python. None imports torch."""
