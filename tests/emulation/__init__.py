"""A second PyTorch device, "emulated", that computes on the CPU under the rules of CUDA.

It rejects operators on mixed devices, counts kernels and transfers, and captures and replays graphs on raw memory.
Registering it changes `torch.accelerator` for the whole process, so only `pytest --device emulated` does so.
"""
