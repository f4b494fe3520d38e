"""Rendering of a search tree: trace → nodes → panels → one SVG."""

from dbs_hf.tree.figure import Tree, draw_tree
