"""Finds Python files and notebooks, and parses them."""

import ast
import json
import os
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from retouch.base.errors import RetouchFileNotFoundError, RetouchValueError

MOST_BYTES = {".py": 10_000_000, ".ipynb": 200_000_000}
TOO_DEEP = "it is nested too deeply"
_SKIPPED = ("__pycache__", "site-packages", "node_modules")
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_IS_CODE = {"code": True, "markdown": False, "raw": False}
_OTHER_LANGUAGE = re.compile(r"\s*%%(?!time|capture|prun|debug)")
_TIMED = re.compile(r"^([ \t]*)%time ", re.MULTILINE)
_MAGIC = re.compile(
    r"^([ \t]*+)(?:(?:[\w, ]+= *)?(?:%%?[a-zA-Z]|!(?!=))(?:.*\\\n)*.*|\?.*|[\w.]+\?+ *"
    r"|(?:pip|conda|cd|ls) +[\w./~-].*)$",
    re.MULTILINE,
)


@dataclass
class Source:
    """A file's code. A notebook's cells are joined, so that names carry from one to the next."""

    body: list[ast.stmt] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    cells: list[tuple[int, int]] = field(default_factory=list)  # lines above each, and its number
    failures: list[tuple[int, int, str]] = field(default_factory=list)  # line, column, reason

    def add(self, text: str, notebook: bool = False) -> None:
        """Parse more code, and note a failure instead of raising it."""
        above = len(self.lines)
        self.lines += text.split("\n")
        try:
            tree = _parse_cell(text) if notebook else _parse(text)
        except SyntaxError as error:
            self.failures.append((above + (error.lineno or 1), error.offset or 1, error.msg))
        except (ValueError, RecursionError, MemoryError) as error:
            self.failures.append(
                (above + 1, 1, str(error) if isinstance(error, ValueError) else TOO_DEEP)
            )
        else:
            if notebook and tree.body and isinstance(tree.body[-1], ast.Expr):
                if not text.rstrip().endswith(";"):
                    vars(tree.body[-1])["displayed"] = True
            self.body += (ast.increment_lineno(tree, above) if above else tree).body


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _parse_cell(text: str) -> ast.Module:
    try:
        return _parse(text)
    except SyntaxError:
        # IPython's own lines become `pass`, and every other line keeps its place.
        text = _TIMED.sub(r"\1pass; ", textwrap.dedent(text))
        return _parse(_MAGIC.sub(lambda m: f"{m[1]}pass" + "\n" * m[0].count("\n"), text))


def read(path: Path) -> Source:
    """A file's code, or the reason that it has none."""
    source = Source()
    try:
        if path.stat().st_size > (most := MOST_BYTES.get(path.suffix.lower(), MOST_BYTES[".py"])):
            raise ValueError(f"it is over the limit of {most // 10**6} MB")
        if path.suffix.lower() == ".ipynb":
            _read_notebook(json.loads(path.read_bytes()), source)
        else:
            source.add(_decoded(path.read_bytes()))
    except RecursionError:
        return Source(failures=[(1, 1, TOO_DEEP)])
    except (OSError, ValueError, SyntaxError) as error:
        return Source(failures=[(1, 1, str(error))])
    except (LookupError, TypeError, AttributeError):
        return Source(failures=[(1, 1, "it is not a notebook of format 4; save it in Jupyter")])
    return source


def _decoded(data: bytes) -> str:
    try:
        return decode_source(data)
    except (UnicodeError, SyntaxError, LookupError):
        raise ValueError(
            "it is not in UTF-8, nor in an encoding it declares; save it as UTF-8"
        ) from None


def _read_notebook(notebook: dict[str, Any], source: Source) -> None:
    language = notebook.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    for number, cell in enumerate(notebook["cells"] if "python" in language.lower() else (), 1):
        text = re.sub(r"\r\n?", "\n", "".join(cell["source"]))
        if _IS_CODE[cell["cell_type"]] and not _OTHER_LANGUAGE.match(text):
            source.cells.append((len(source.lines), number))
            source.add(text, notebook=True)


def files(paths: Sequence[Path]) -> list[Path]:
    """The files named, and those in the folders named, each once."""
    found: dict[Path, Path] = {}
    for path in (path.expanduser() for path in paths):
        if not path.exists():
            raise RetouchFileNotFoundError(f"{path} does not exist.")
        for file in _below(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    if not found:
        raise RetouchValueError(f"there is no .py or .ipynb file in {', '.join(map(str, paths))}.")
    return list(found.values())


def _below(top: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for folder, inner, names in os.walk(top, onerror=refuse):
        inner[:] = sorted(name for name in inner if not _is_foreign(Path(folder, name)))
        paths = (
            Path(folder, name) for name in sorted(names) if name.lower().endswith(tuple(MOST_BYTES))
        )
        yield from filter(Path.is_file, paths)


def _is_foreign(folder: Path) -> bool:
    hidden = folder.name.startswith(".") or folder.name in _SKIPPED
    return hidden or any((folder / mark).exists() for mark in _ENVIRONMENT)
