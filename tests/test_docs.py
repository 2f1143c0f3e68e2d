"""The examples in the docs run, and print what the docs say."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from retouch.cli.main import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon|console|toml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Checker(doctest.OutputChecker):
    def check_output(self, want, got, flags):
        return super().check_output(want, got.removeprefix("retouch.base.errors."), flags)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names, failures = {"__name__": "docs"}, []
    runner = doctest.DocTestRunner(
        Checker(), optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(text, names)
        elif language == "toml":
            Path("rules.toml").write_text(text)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(text, names, page.name, None, 0)
            runner.run(test, out=failures.append, clear_globs=False)
            names = test.globs
        else:
            for command, _, expected in (c.partition("\n") for c in text.split("$ retouch ")[1:]):
                run(shlex.split(command))
                assert capsys.readouterr() == (expected, "")
    assert not failures, "".join(failures)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE
        )
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]
