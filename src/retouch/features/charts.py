"""The pictures of a sweep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, pyplot

from retouch.base.names import printable


def draw(rows: Sequence[dict[str, Any]], baseline: float, ax: Any, most: int) -> Any:
    """Bars sorted by effect for one level; for several, a heat map in the model's order."""
    names = list(dict.fromkeys(row["name"] for row in rows))
    levels = list(dict.fromkeys(str(row["level"]) for row in rows))
    change, spread = np.full((2, len(names), len(levels)), np.nan)
    place = {name: n for n, name in enumerate(names)}
    for row in rows:
        at = place[row["name"]], levels.index(str(row["level"]))
        change[at], spread[at] = row["change"], row["std"]
    order = np.argsort(-np.nan_to_num(np.abs(change), nan=np.inf).max(1), kind="stable")[:most]
    order = order if len(levels) == 1 else np.sort(order)
    labels = [printable(names[n]) for n in order]
    if ax is None:
        size = 5.5 + 0.07 * max(map(len, labels)), 1.8 + 0.19 * len(order)
        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    caption = f"change from the baseline of {baseline:.4g}"
    if len(levels) == 1:
        _bars(ax, change[order, 0], spread[order, 0], caption)
    else:
        _heat_map(ax, change[order], levels, caption)
    ax.set_yticks(range(len(order)), labels, fontsize=8, parse_math=False)
    title = [f"level {levels[0]}"] * (levels != ["None"] and len(levels) == 1)
    title += [f"the {most} most sensitive of {len(names):,}"] * (len(names) > most)
    ax.set_title(", ".join(title), parse_math=False)
    return ax


def _bars(ax: Any, change: Any, spread: Any, caption: str) -> None:
    finite = np.isfinite(change)
    ax.barh(
        range(len(change)), np.where(finite, change, 0), xerr=np.nan_to_num(spread), ecolor="0.3"
    )
    for n in np.flatnonzero(~finite):
        ax.text(0, n, f" {change[n]}", va="center", fontsize=8, color="firebrick")
    ax.axvline(0, color="0.2", linewidth=0.8)
    ax.set(xlabel=caption, ylim=(len(change) - 0.4, -0.6))


def _heat_map(ax: Any, change: Any, levels: list[str], caption: str) -> None:
    top = np.abs(change[np.isfinite(change)]).max(initial=0) or 1
    # Levels usually span decades, and a linear scale would show only the last one.
    scale = colors.SymLogNorm(10 ** np.ceil(np.log10(top) - 3), vmin=-top, vmax=top)
    palette = colormaps["RdBu_r"].with_extremes(bad="0.5")
    image = ax.imshow(change, cmap=palette, norm=scale, aspect="auto", interpolation="nearest")
    ax.set_xticks(range(len(levels)), levels, parse_math=False)
    ax.set_xlabel("level")
    ax.figure.colorbar(image, ax=ax, label=caption, aspect=max(10, len(change)))
