"""Draw the last column of a benchmark's Markdown table as bars, against a ratio of 1.

Example:
  nets.py > table.md && chart.py table.md speed.png
"""

import argparse
import re
from pathlib import Path

from caffelite.reports.style import COLOURS, INK, figure


def read_ratios(text):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return {row[0]: float(row[-1]) for row in rows if re.fullmatch(r"\d+(\.\d+)?", row[-1])}


def main():
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("table", type=Path)
    flags.add_argument("picture")
    flags.add_argument("--title", default="Speed against the fastest peer")
    args = flags.parse_args()
    ratios = read_ratios(args.table.read_text())
    if not ratios:
        flags.error(f"{args.table} has no row that ends in a ratio")
    with figure(args.picture, 4.6, 0.8 + 0.17 * len(ratios)) as drawing:
        axes = drawing.subplots()
        colours = [COLOURS[2 if ":predict:" in row else 0] for row in ratios]
        bars = axes.barh(list(ratios), list(ratios.values()), 0.7, color=colours)
        axes.bar_label(bars, fmt="%.2f×", padding=3, bbox={"color": "white", "pad": 0.5})
        axes.axvline(1, color=INK, linewidth=1)
        axes.set(title=args.title, xlabel="the peer's time over caffelite's")
        axes.set(xlim=(0, 1.2 * max(1, *ratios.values())), ylim=(len(ratios) - 0.4, -0.6))
        axes.grid(False, axis="y")


if __name__ == "__main__":
    main()
