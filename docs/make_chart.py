"""Draw speed.png from the table of GPU readings in performance.md: python docs/make_chart.py"""

from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
COLOURS = ("#c8c8c8", "#8fbbe0", "#707070", "#1f6fb2")


def table() -> list[list[str]]:
    section = (HERE / "performance.md").read_text(encoding="utf-8").split("## On a GPU")[1].split("\n## ")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| ")]


def main() -> None:
    (_, *variants), *rows = table()
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for column, (variant, colour) in enumerate(zip(variants, COLOURS, strict=True), 1):
        times = {
            at + 0.21 * (column - 2.5): float(row[column].split()[0]) for at, row in enumerate(rows) if row[column]
        }
        bars = axes.barh(list(times), list(times.values()), 0.21, color=colour, label=variant.replace("O2", "ampfx O2"))
        axes.bar_label(bars, padding=2, fontsize=6.5)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows], fontsize=9)
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="Milliseconds of a step; less is better.  * Autocast tuned by hand.")
    axes.set_title("A training step in bf16, at commit 32c6db7", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(HERE / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
