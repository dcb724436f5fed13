"""The ```python blocks of the README and the manual run, in order, in one namespace for each page.

The line before a block may be `<!-- not run: REASON -->`, and then the block is only compiled. A page can make
the files and names that its examples take for granted in a hidden block, from `<!-- setup` to `-->`.
"""

import re

import pytest

from tests.process import ROOT

BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->|^(?P<skip><!-- not run: [^\n]+-->\n+)?```python\n(?P<code>.*?)^```",
    re.MULTILINE | re.DOTALL,
)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_page(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        part = "code" if block["setup"] is None else "setup"
        code = compile("\n" * text.count("\n", 0, block.start(part)) + block[part], str(page), "exec")
        if not block["skip"]:
            exec(code, names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        run_page(page)
    except ModuleNotFoundError as error:
        if error.name.startswith("pylstm"):
            raise
        pytest.skip(f"needs {error.name}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_setup_and_skip_markers(tmp_path):
    page = tmp_path / "page.md"
    blocks = ["<!-- setup\nran = [1]\n-->", "<!-- not run: needs a GPU -->\n```python\nran += [2]\n```"]
    page.write_text("\n".join([*blocks, "```python\nran += [3]\n```", "```sh\nls\n```"]))
    assert run_page(page)["ran"] == [1, 3]
