"""Runs any Transformers model's `forward` on the shared KV cache."""
