"""Measurements of the device: its name, its peak memory and its memory bandwidth."""

import ctypes
import platform
import re
import time
from functools import cache
from pathlib import Path

import torch


def describe_hardware(device: str) -> str:
    if device != "cpu":
        return f"one {torch.cuda.get_device_name(device)}"
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{torch.get_num_threads()} cores of {names[0]} ({torch.backends.cpu.get_cpu_capability()})"


def reset_peak_memory(device: str) -> None:
    """Return unused memory to the system, and lower the peak to the current usage."""
    if device == "cpu":
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def get_peak_memory(device: str) -> int:
    """Return bytes: the process's peak resident set on a CPU, and PyTorch's peak allocation on a GPU."""
    if device == "cpu":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return torch.cuda.max_memory_allocated(device)


@cache
def measure_copy_bandwidth(device: str, byte_count: int = 2**30, copy_count: int = 20) -> float:
    """Return the bytes read plus the bytes written per second by a copy within the device."""
    source = torch.ones(byte_count // 4, dtype=torch.float32, device=device)
    destination = source.clone()
    destination[-1].item()  # synchronizes
    start = time.perf_counter()
    for _ in range(copy_count):
        destination.copy_(source)
    destination[-1].item()
    return 2 * byte_count * copy_count / (time.perf_counter() - start)
