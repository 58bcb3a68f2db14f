import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: blocks
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_python_blocks_run_in_order(page, monkeypatch):
    """A block that cannot run here is fenced as `py`."""
    monkeypatch.chdir(ROOT)
    names = {}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), names)
