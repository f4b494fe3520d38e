"""Attention over the shared KV cache."""
