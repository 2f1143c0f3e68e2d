"""`retouch lint` beside torchfix, as whole processes on installed sources."""

import statistics
from importlib.util import find_spec
from pathlib import Path

from commands import RETOUCH
from timing import markdown, process

TORCHFIX = Path(__file__).parent.parent / ".venv-torchfix/bin/torchfix"


def tables(folder, wanted):
    rows = []
    for name in ("peft", "transformers") if wanted("linting") else ():
        tree = Path(find_spec(name).origin).parent
        lines = sum(path.read_bytes().count(b"\n") for path in tree.rglob("*.py"))
        ours = statistics.median(process(RETOUCH, "lint", tree)[0] for _ in range(3))
        # The peer would need many minutes for the larger tree.
        peer = process(TORCHFIX, tree)[0] if name == "peft" else None
        beside = [f"{peer:.1f}", f"{peer / ours:.0f}x"] if peer else ["not run", ""]
        rows.append([name, f"{lines:,}", f"{ours:.2f}", *beside])
        print(*rows[-1], sep=" | ", flush=True)
    return {"linting": markdown(["Tree", "Lines", "retouch, s", "torchfix, s", "Ratio"], rows)}
