"""The paper's experiments: data, methods, tuning, metrics, analyses and reports. Needs the `eval` extra."""
