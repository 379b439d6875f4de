"""Kernels on eight CPU devices, and on two processes joined over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pypto_jax.kernels.offline import PLUGIN_ENVIRONMENT


def run_together(*argument_lists):
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.kernels.on_many_devices", *arguments],
            cwd=Path(__file__).parents[2],
            env=direct | PLUGIN_ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for arguments in argument_lists
    ]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=300)
            assert process.returncode == 0 and "checked" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.long
def test_eight_devices():
    run_together(["eight_devices"])


@pytest.mark.long
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run_together(*(["two_processes", address, rank] for rank in "01"))
