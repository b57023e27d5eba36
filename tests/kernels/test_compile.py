import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY = 227 * 1024  # the most that a block can have, on Hopper and on Blackwell


@pytest.mark.parametrize("capability", [90, 100])
def test_every_kernel_compiles_and_fits(capability, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_all", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = json.loads(result.stdout)
    assert "_gate_up" in kernels
    for name, sizes in kernels.items():
        assert sizes, f"{name} was never launched"
        assert max(sizes) <= SHARED_MEMORY, name
