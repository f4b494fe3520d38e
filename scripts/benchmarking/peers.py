"""The peer implementations, installed outside the running environment and sharing its PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dbs_hf"
OLD_TRANSFORMERS_VERSION = "4.56.2"
_REQUIREMENTS = [f"transformers=={OLD_TRANSFORMERS_VERSION}", "ctranslate2>=4.9,<5"]


def install_peers() -> Path:
    """Install the peers into the cache unless they are there, and return their directory."""
    directory = CACHE_DIRECTORY / f"peers-{sys.implementation.cache_tag}"
    if not (directory / "complete").exists():
        print(f"Installing {' and '.join(_REQUIREMENTS)} into {directory}", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--upgrade"]
        subprocess.run([*command, "--target", str(directory), *_REQUIREMENTS], check=True)
        # Transformers 5 installs `kernels`, which 4.56.2 would import and which requires a newer huggingface_hub.
        (directory / "kernels.py").write_text("raise ImportError('hidden from the old Transformers')\n")
        (directory / "complete").touch()
    return directory


def build_peer_environment(peer_directory: Path | None = None) -> dict[str, str]:
    """Return environment variables under which Python imports the peers, by default from the cache."""
    search_path = [str((peer_directory or install_peers()).resolve()), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, search_path))}
