"""Imports go one way."""

import re

import pytest

from tests.support.helpers import ROOT


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("pallas_kernels/**/*.py", r"jaxgpuops"),
        ("pallas_kernels/team/**/*.py", r"pallas_kernels\.(?!team|compat)"),
        ("pallas_kernels/linalg/*.py", r"pallas_kernels\.linalg\.eigen"),
        ("pallas_kernels/linalg/panels/*.py", r"pallas_kernels\.linalg\.(eigen|singular)"),
        ("jaxgpuops/_core/**/*.py", r"jaxgpuops\.(?!_core)"),
        ("tests/**/*.py", r"tests.*\btest_"),
    ],
)
def test_no_file_imports_what_is_built_on_it(files, forbidden):
    texts = {path: path.read_text(encoding="utf-8") for path in ROOT.glob(files)}
    statement = re.compile(rf"^ *(from|import) {forbidden}", re.MULTILINE)
    assert texts and [path for path, text in texts.items() if statement.search(text)] == []
