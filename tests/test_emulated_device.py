"""Runs the tests marked `device` on the emulated device, which needs a process of its own."""

import subprocess
import sys

import pytest


def test_device_tests_pass_on_emulated_device(request):
    if request.config.getoption("--device") != "cpu":
        pytest.skip("this run has a device already")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--device=emulated", "-m", "device"]
    result = subprocess.run(
        [*command, "tests/runner", "tests/search"], cwd=request.config.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " skipped" not in result.stdout
