"""Axes, legend, text and color utilities that all plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from ..arrays import Array

MAX_LEGEND_ENTRIES = 12


def get_or_create_axes(ax: Any, **figure_options: Any) -> Any:
    """Return `ax`, or if it is None, the axes of a new figure with `figure_options`."""
    return ax or plt.subplots(layout="constrained", **figure_options)[1]


def add_legend(ax: Any, **legend_options: Any) -> None:
    """Add a legend to the right of `ax`, where it cannot cover the data."""
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, **legend_options)


def escape_mathtext(text: Any) -> str:
    """Escape the dollar signs in `text`, which Matplotlib would parse as math delimiters."""
    return str(text).replace("$", r"\$")


def make_palette(n_colors: int) -> Array:
    """Return distinct RGBA colors, with shape (n_colors, 4)."""
    if n_colors <= 10:
        return plt.get_cmap("tab10")(np.arange(n_colors))
    return plt.get_cmap("turbo")(np.linspace(0, 1, n_colors))
