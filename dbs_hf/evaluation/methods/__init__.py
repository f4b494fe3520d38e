"""The decoding methods that the paper compares, all built on the same beam search."""
