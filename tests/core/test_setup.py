"""What `make` and the extras install."""

import os
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest

from tests.support.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HOPPER = "580.65.06, 9.0"

needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def requirements(folder, gpus, *arguments):
    """What `make` would ask pip for, where nvidia-smi prints `gpus`."""
    mock = folder / "nvidia-smi"
    mock.write_text(f"#!/bin/sh\necho '{gpus}'\n")
    mock.chmod(0o755)
    command = ["make", "--dry-run", f"VENV={folder}/env", f"DEV_VENV={folder}/env", *arguments]
    environment = {
        "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"
    }  # And no outer make's flags.
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
    return shlex.split(re.search("--editable (.*)", printed)[1])


@needs_make
@pytest.mark.parametrize(
    ("gpus", "extra"),
    [
        (HOPPER, "cuda"),
        ("595.45, 12.0", "cuda"),
        ("580.65.06, 7.5", "cuda"),
        ("575.57.08, 9.0", "cuda12"),
        ("525.60.13, 8.0", "cuda12"),
        ("580.65.06, 7.0", "cuda12"),
        ("580.65.06, 10.0\n580.65.06, 6.1\n580.65.06, 8.6", "cuda12"),
        ("520.61.05, 8.0", None),
        ("535.54.03, 5.0", None),
        ("NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver.", None),
        ("", None),
    ],
)
def test_make_chooses_cuda_by_the_driver_and_the_gpus(gpus, extra, tmp_path):
    assert requirements(tmp_path, gpus, "demo") == [f".[{extra},demo]" if extra else ".[demo]"]
    assert requirements(tmp_path, gpus, "test") == [f".[{extra or 'compile'},dev]"]
    assert (extra or "compile") in PROJECT["optional-dependencies"]


@needs_make
def test_the_choice_can_be_overridden(tmp_path):
    chosen = requirements(tmp_path, HOPPER, "demo", "CUDA=cuda12", "PINS=jax==0.11.2")
    assert chosen == [".[cuda12,demo]", "jax==0.11.2"]


@needs_make
@pytest.mark.parametrize("gpus", [HOPPER, "550.54.15, 9.0", ""])
@pytest.mark.parametrize("own", ["cuda12", "cuda13", "rocm7"])
def test_make_adds_no_plugin_beside_ones_own(own, gpus, tmp_path):
    (tmp_path / f"env/lib/python3.12/site-packages/jax_{own}_plugin").mkdir(parents=True)
    assert requirements(tmp_path, gpus, "test") == [".[dev]", f"jax[{own}-local]>=0.10"]


def test_only_the_extras_for_cuda_bring_a_plugin():
    extras = {"": PROJECT["dependencies"], **PROJECT["optional-dependencies"]}
    with_plugin = {name for name, needs in extras.items() if re.search("cuda|compile", str(needs))}
    assert with_plugin == {"cuda", "cuda12", "compile"}
    assert "plugin" not in (ROOT / ".ci/run").read_text()
