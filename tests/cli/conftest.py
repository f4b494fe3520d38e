import json

import pytest

from dbs_hf.cli import main
from tests import tiny_checkpoints as tiny


@pytest.fixture(scope="session")
def checkpoint_paths(tmp_path_factory):
    """Directories of tiny checkpoints, by model name."""
    root = tmp_path_factory.mktemp("checkpoints")
    return {
        "marian": tiny.save_marian(root / "marian"),
        "blip": tiny.save_blip(root / "blip"),
        "vit-gpt2": tiny.save_vit_gpt2(root / "vit-gpt2"),
        "gpt2": tiny.save_gpt2(root / "gpt2"),
        "chat": tiny.save_gpt2(root / "chat", chat=True),
    }


@pytest.fixture
def images(tmp_path):
    return [tiny.save_image(tmp_path / f"{seed}.png", seed) for seed in range(2)]


@pytest.fixture
def run_command(capsys):
    """Run `dbs-hf generate` in this process: (status, stdout, stderr)."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["generate", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def generate_records(run_command, checkpoint_paths):
    """Run a short search that must succeed, and parse its JSON output."""

    def run(model_name, *arguments):
        status, out, err = run_command(
            "--model", checkpoint_paths[model_name], "--num-beams", 4, "--max-new-tokens", 6, *arguments, "--json"
        )
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()]

    return run
