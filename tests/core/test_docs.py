"""The examples in the manual run, and their assertions hold."""

import re

import jax
import pytest

from tests.support.helpers import ROOT

EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page, capsys):
    """A `print(...)  # text` line must print that text."""
    code = "\n".join(EXAMPLES[page])
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec(code, {})
    printed, promised = capsys.readouterr().out, re.findall(r"print\(.*\)  # (.*)", code)
    assert promised and all(text in printed for text in promised)
