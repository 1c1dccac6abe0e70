"""Draw docs/images/speed.svg from the first table of docs/performance.md. Needs matplotlib."""

from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def ratios() -> dict[str, dict[str, float]]:
    """By model, then by figure. Each model has three columns, of which the last is the ratio."""
    lines = dropwhile(lambda line: line[:1] != "|", (DOCS / "performance.md").read_text("utf-8").splitlines())
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in takewhile(bool, lines))
    return {
        head[column]: {row[0].partition(" (")[0]: float(row[column + 2]) for row in rows}
        for column in range(1, len(head), 3)
    }


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})  # small, and the same at every run
    models = ratios()
    figure, panels = plt.subplots(1, len(models), sharex=True, sharey=True, figsize=(10, 3), layout="constrained")
    for panel, (model, figures) in zip(panels, models.items(), strict=True):
        panel.bar_label(panel.barh(list(figures), list(figures.values())), fmt="%gx", padding=3)
        panel.axvline(1, color="black", linewidth=1, linestyle="--")
        panel.set(title=model, xmargin=0.2, ylim=(len(figures) - 0.5, -0.5))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Times better than vLLM, which is the dashed line", fontsize="medium")
    figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
