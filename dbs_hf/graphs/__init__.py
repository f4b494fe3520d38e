"""CUDA graphs, which remove the launch overhead of a step's kernels, and the buffers that they are captured on."""

from dbs_hf.graphs.capture import supports_graphs
from dbs_hf.graphs.workspace import GraphWorkspace, round_up_to_bucket

__all__ = ["GraphWorkspace", "round_up_to_bucket", "supports_graphs"]
