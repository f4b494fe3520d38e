"""The schema of an experiment config, and its YAML loader."""
