"""Draws the README's chart: python chart.py results.json chart.svg"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

contenders = json.loads(Path(sys.argv[1]).read_text())["peers"]["contenders"]
speeds = sorted(
    (own["decode"], name if name.startswith("Foretell") else f"{name.split()[0]}, speculative")
    for name, own in contenders.items()
)
with rc_context({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}):
    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    colors = ["#2e9e44" if name == "Foretell" else "#9aa4ad" for _, name in speeds]
    bars = axes.barh([name for _, name in speeds], [speed for speed, _ in speeds], color=colors)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.margins(x=0.1)
    axes.set_xlabel("tokens a second: SmolLM2-1.7B-Instruct, 16-bit weights, 2 cores")
    figure.savefig(sys.argv[2], metadata={"Date": None})
