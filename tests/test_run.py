"""`./run` in a copy of the checkout, with stub interpreters that install nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PYTHON_STUB = """#!/bin/sh
case "$1 $2" in
    "--version ") echo "Python 3.{minor}.0" ;;
    "-c "*) exec "{python}" -S -c "import sys; sys.version_info = (3, {minor}, 0); $2" ;;
    "-m venv") rm -rf "$4"; mkdir -p "$4/bin"; cp "$0" "$4/bin/python" ;;
    "-m pip") echo "3.{minor} $6" >> "{log}"; exit {pip_status} ;;
esac
"""

pytestmark = pytest.mark.skipif(os.name != "posix", reason="./run is a shell script")


class Checkout:
    def __init__(self, directory):
        self.root, self._log_path = directory / "my checkout", directory / "installs"
        self.root.mkdir()
        self._log_path.touch()
        for name in ("run", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root)

    def create_python_stub(self, minor, pip_status=0):
        path = self.root.parent / f"python3.{minor}"
        path.write_text(
            PYTHON_STUB.format(minor=minor, pip_status=pip_status, python=sys.executable, log=self._log_path)
        )
        path.chmod(0o755)
        return path

    def run_script(self, python):
        command, environment = [self.root / "run", "python", "--version"], os.environ | {"PYTHON": str(python)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    @property
    def install_log(self):
        return self._log_path.read_text().replace(str(self.root), ".").splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_old_python_is_rejected_and_next_call_succeeds(checkout):
    result = checkout.run_script(checkout.create_python_stub(14))
    assert result.returncode == 1
    assert "3.15 or later" in result.stderr and "is Python 3.14.0" in result.stderr
    assert checkout.run_script(checkout.create_python_stub(15)).stdout == "Python 3.15.0\n"
    assert checkout.run_script(checkout.create_python_stub(14)).stdout == "Python 3.15.0\n"
    assert checkout.install_log == ["3.15 .[dev]"]


def test_error_names_missing_python(checkout):
    assert "python-none is not an executable Python" in checkout.run_script("python-none").stderr


def test_venv_with_old_python_is_replaced(checkout):
    subprocess.run([checkout.create_python_stub(14), "-m", "venv", "--clear", checkout.root / ".venv"], check=True)
    assert checkout.run_script(checkout.create_python_stub(17)).stdout == "Python 3.17.0\n"


def test_venv_with_deleted_python_is_replaced(checkout):
    checkout.run_script(checkout.create_python_stub(16))
    (checkout.root / ".venv/bin/python").unlink()
    assert checkout.run_script(checkout.create_python_stub(17)).stdout == "Python 3.17.0\n"
    assert checkout.install_log == ["3.16 .[dev]", "3.17 .[dev]"]


def test_failed_first_install_removes_the_venv(checkout):
    result = checkout.run_script(checkout.create_python_stub(20, pip_status=1))
    assert result.returncode == 1 and "could not install the project for Python 3.20.0" in result.stderr
    assert checkout.run_script(checkout.create_python_stub(17)).stdout == "Python 3.17.0\n"


def test_failed_update_keeps_the_venv(checkout):
    subprocess.run(
        [checkout.create_python_stub(17, pip_status=1), "-m", "venv", "--clear", checkout.root / ".venv"], check=True
    )
    assert checkout.run_script(checkout.create_python_stub(16)).returncode == 1
    assert (checkout.root / ".venv/bin/python").exists()
