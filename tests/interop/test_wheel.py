"""The built package, installed as a newcomer would install it, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Taken before the scratch world hides it: pip must still find its index.
PIP_ENVIRONMENT = dict(os.environ)


@pytest.mark.timeout(600)
def test_the_wheel_holds_one_package_and_its_demo_runs_without_extras(scratch):
    def pip(python, *args):
        subprocess.run([python, "-m", "pip", "-q", *args], env=PIP_ENVIRONMENT, check=True)

    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", ".", ROOT)
    [wheel] = scratch.project.glob("*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in files} == {"mcpledger"}
    assert {"mcpledger/py.typed", "mcpledger/actors/machine/calls.py"} <= set(files)

    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    pip("env/bin/python", "install", wheel)
    demo = subprocess.run(["env/bin/mcpledger", "demo"], capture_output=True, text=True, check=True)
    assert " 0 diverged" in demo.stdout
