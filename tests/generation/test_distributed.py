"""Two processes that share one model under FSDP, and need different numbers of steps."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dbs_hf
from tests.architectures import assert_same_output, build_inputs, build_model, generate_diverse


def run_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank)
    unsharded, sharded = build_model("Llama"), build_model("Llama", enabled=False)
    mesh = init_device_mesh("cpu", (2,))
    for part in *sharded.model.layers, sharded:
        fully_shard(part, mesh=mesh)
    inputs, length = build_inputs("Llama", unsharded), {"max_new_tokens": (2, 7)[rank]}
    expected = generate_diverse(unsharded, inputs, **length)

    assert_same_output(
        generate_diverse(sharded, inputs, **length, custom_generate=dbs_hf.diverse_beam_search), expected
    )
    dbs_hf.enable(sharded)
    for synced_gpus in None, True:
        assert_same_output(generate_diverse(sharded, inputs, **length, synced_gpus=synced_gpus), expected)
    assert_same_output(generate_diverse(unsharded, inputs, **length, synced_gpus=True), expected)

    embedding = length | {"diversity": "embedding", "diversity_penalty": 2.0}  # each process holds half of the matrix
    assert_same_output(generate_diverse(sharded, inputs, **embedding), generate_diverse(unsharded, inputs, **embedding))

    for groups in (1, 3)[rank], (3, 1)[rank]:  # the other process runs Transformers' own loop
        output = generate_diverse(sharded, inputs, **length, num_beam_groups=groups)
        assert output.sequences.equal(generate_diverse(unsharded, inputs, **length, num_beam_groups=groups).sequences)

    if rank == 0:  # a search that fails leaves the other process running
        with pytest.raises(ZeroDivisionError):
            generate_diverse(sharded, inputs, prefix_allowed_tokens_fn=lambda index, input_ids: 1 / 0)
    else:
        assert_same_output(generate_diverse(sharded, inputs, **length), expected)
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this PyTorch shards on GPUs only")
def test_fsdp_ranks_stay_synchronized(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "tests.generation.test_distributed", str(tmp_path / "store")]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_rank(int(sys.argv[2]), sys.argv[1])
