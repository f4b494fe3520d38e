"""The modules of scripts/benchmark.py."""
