"""A process that times contenders. Each input line is a JSON list: a method of `Worker`, then its arguments."""

import gc
import json
import re
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarking import contenders, hardware, models
from benchmarking.workloads import WORKLOADS

#: Linear layers that run once per call: the encoder's, and the key and value projections of cross-attention.
_PREFILL_ONLY_LAYER = re.compile(
    r"^(model\.)?encoder\.|^vision_model\."
    r"|(encoder_attn\.[kv]_proj|EncDecAttention\.[kv]|crossattention\.self\.(key|value))$"
)


class Worker:
    def __init__(self, device: str, sentences_path: Path) -> None:
        lines = sentences_path.read_text(encoding="utf-8-sig").splitlines()
        self._sentences = [line.strip() for line in lines if line.strip()]
        self._device = device
        self._runners: dict[str, contenders.BatchRunner] = {}
        self._initial_memory = 0

    def resolve_checkpoint(self, model_name: str) -> str:
        return models.resolve_checkpoint(model_name)

    def load_workload(self, workload_name: str, contender_names: list[str]) -> None:
        workload = WORKLOADS[workload_name]
        self._runners = {
            name: contenders.build_batch_runner(name, workload, self._sentences, self._device)
            for name in contender_names
        }
        gc.collect()
        hardware.reset_peak_memory(self._device)
        self._initial_memory = hardware.get_peak_memory(self._device)

    def time_batches(self, contender: str, batch_count: int, overrides: dict[str, Any]) -> float:
        start = time.perf_counter()
        for batch_index in range(batch_count):
            self._runners[contender](batch_index, overrides)
        return time.perf_counter() - start

    def get_memory_growth(self) -> int:
        return hardware.get_peak_memory(self._device) - self._initial_memory

    def get_packed_bytes(self) -> int:
        from dbs_hf.runner.ops.packed_weights import get_packed_bytes

        return get_packed_bytes()

    def measure_weight_read(self, workload_name: str, contender: str) -> dict[str, float]:
        """Return the bytes of the matrices that one decode step reads, and the device's bandwidth."""
        model = contenders.get_model(contender, WORKLOADS[workload_name], self._device)
        weight_bytes = sum(
            module.weight.nbytes
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and not _PREFILL_ONLY_LAYER.search(name)
        )
        return {"weight_bytes": weight_bytes, "bandwidth": hardware.measure_copy_bandwidth(self._device)}

    def describe_environment(self) -> dict[str, str]:
        versions = {"torch": torch.__version__, "transformers": transformers.__version__}
        return {"device": self._device, "hardware": hardware.describe_hardware(self._device)} | versions


def serve_requests(device: str, sentences_path: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    worker = Worker(device, Path(sentences_path))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        with redirect_stdout(sys.stderr):  # standard output carries the responses only
            response = getattr(worker, method)(*arguments)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
