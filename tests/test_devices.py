import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


def start(devices, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, str(Path(__file__).with_name("devices.py")), *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def checked(*processes, devices):
    try:
        results = [json.loads(process.communicate(timeout=240)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for result in results:
        assert result["devices"] == devices and result["shard"] == result["decided_shard"] == 400_000 // devices
        assert result["same_cells"] and not result["gathers"]
        assert result["loss"] == pytest.approx(result["loss_on_one_device"], rel=1e-4)
        assert result["loss"] == pytest.approx(0.100, rel=0.01)
    return results


def test_four_devices():
    (result,) = checked(start(4), devices=4)
    # Inside jit, on a mesh with automatic axes, and under jax.set_mesh.
    assert result["other_losses"] == pytest.approx([result["loss"]] * 3, rel=0.002)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    first, second = checked(start(1, 0, port), start(1, 1, port), devices=2)
    assert first["decisions"] == second["decisions"]
