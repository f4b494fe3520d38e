"""The study behind docs/auto.md and docs/reranking.md. `scripts/measure_auto.py` runs it."""
