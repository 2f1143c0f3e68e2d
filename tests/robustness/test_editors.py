"""Rules and code as Windows and editors save them give the same result, or name the cause."""

import json
import unicodedata

import pytest
import torch

import retouch as rt
from retouch.lint.checking import RULES, check

RULES_FILE = '# règles\nkeep = ["own"]\n\n[[rename]]\nfrom = "tête.重.{p}"\nto = "head.{p}"\n'
CODE = "# café\né = 1; m.state_dict()['重'] = 1\nm.state_dict()['a'] = 1  # noqa: RT001\n"
line_ends = pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])


@pytest.fixture
def save(tmp_path):
    def write(name, text, encoding="utf-8", newline="\n"):
        path = tmp_path / "Mes modèles (2) [重]" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding, "replace", newline)
        return path

    return write


def loaded(rules):
    model = {"head.w": torch.zeros(1), "own": torch.zeros(1)}
    rt.load(model, {"tête.重.w": torch.ones(1)}, rules=rules)
    return {name: tensor.item() for name, tensor in model.items()}


@line_ends
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_rules(save, encoding, newline):
    assert loaded(save("my rules.toml", RULES_FILE, encoding, newline)) == {"head.w": 1, "own": 0}


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        (RULES_FILE, "utf-16", "save it as UTF-8"),
        (RULES_FILE, "cp1252", "save it as UTF-8"),
        ('keep = ["own"]\n', "utf-16-le", r"k\x00e\x00"),
        (RULES_FILE.replace('"own"', "\u201cown\u201d"), "utf-8", r"keep = [\u201cown\u201d]"),
        (RULES_FILE.replace("keep = ", "keep =\xa0"), "utf-8", r"keep =\xa0["),
        (unicodedata.normalize("NFD", RULES_FILE), "utf-8", r'"te\u0302te.重.{p}" matches no'),
    ],
    ids=range(6),
)
def test_rules_that_cannot_be_taken_as_meant(save, text, encoding, cause):
    with pytest.raises(rt.RetouchError) as caught:
        loaded(save("my rules.toml", text, encoding))
    assert cause in str(caught.value)


@line_ends
@pytest.mark.parametrize(
    ("name", "encoding"),
    [("my code.py", "utf-8-sig"), ("my code.ipynb", "utf-8-sig"), ("my code.ipynb", "utf-16")],
)
def test_code(save, name, encoding, newline):
    cell = {"cell_type": "code", "source": CODE.replace("\n", newline)}
    text = CODE if name.endswith(".py") else json.dumps({"cells": [cell]}, indent=1)
    findings = check([save(name, text, encoding, newline)], {"RT000", *RULES})
    assert [(f.line, f.column, f.fix) for f in findings] == [
        (2, 8, "m.state_dict()['重'].copy_(1)")
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("start", ["", "\n\n"])
def test_code_that_python_could_not_read_either(save, encoding, start):
    (finding,) = check([save("my code.py", start + CODE, encoding)], {"RT000", *RULES})
    assert "save it as UTF-8" in finding.message
