"""Run directories, their store of n-best lists, and the workers that decode them."""
