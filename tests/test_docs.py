"""Every Python example in the manual runs, and every link in it leads somewhere."""

import os
import re
import runpy
from pathlib import Path

import pytest

from tests.support.processes import Process

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    assert "assert " in code, "an example shows its result in an assert"
    script = tmp_path / "example.py"
    script.write_text(code)

    def run():
        os.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")

    Process(run).result()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
