"""The examples in the manual print what it says, and its links lead somewhere."""

import doctest
import re
import shutil
from pathlib import Path

import pytest

from tests.support.command import run_successfully

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CHANGELOG.md"), *ROOT.glob("docs/*.md")])
EXAMPLE_PATTERN = re.compile(r"^```(pycon|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text("utf-8"))]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").is_dir(), reason="This test needs docs/.")


def check_console_example(text):
    for command, expected in re.findall(r"^\$ gpusmo (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        result = run_successfully(command)
        actual = result.err + result.out
        assert doctest.OutputChecker().check_output(expected, actual, doctest.ELLIPSIS), actual


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_print_their_documented_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    for path in ROOT.glob("docs/*.csv"):
        shutil.copy(path, tmp_path)
        shutil.copy(path, tmp_path / "docs")
    namespace = {}
    for language, text in EXAMPLE_PATTERN.findall(page.read_text("utf-8")):
        if ".onnx" in text:
            pytest.importorskip("onnx")
            pytest.importorskip("onnxruntime")
        if language == "console":
            check_console_example(text)
            continue
        example = doctest.DocTestParser().get_doctest(text, namespace, page.name, None, 0)
        runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
        assert runner.run(example, clear_globs=False).failed == 0
        namespace = example.globs


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []
