"""Analyses of a run: parameter curves, error analysis, image complexity and the preference study."""
