"""Draws the README's chart from compare.py's results: python chart.py results.json chart.svg"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

LABELS = {
    "target_Q4_K_M": "1.7B, Q4_K_M: llama.cpp",
    "target_Q8_0": "1.7B, Q8_0: llama.cpp",
    "llama_cpp": "1.7B, 16 bits: llama.cpp",
    "openvino": "1.7B, 16 bits: OpenVINO",
    "transformers": "1.7B, 16 bits: transformers",
    "unpaired_Q4_K_M": "3B, Q4_K_M: llama.cpp",
}
BAR = 0.4  # of a row's height

results = json.loads(Path(sys.argv[1]).read_text())
ours, theirs = [], []
for suite in LABELS:
    speeds = (own["decode"] for own in results[suite]["contenders"].values())
    plain, drafted, _, default, *forks = speeds
    ours.append(default)
    theirs.append(max(plain, drafted, *forks))

with rc_context({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}):
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, rows = figure.subplots(), range(len(LABELS))
    for name, speeds, color, shift in (
        ("Foretell", ours, "#2e9e44", -BAR / 2),
        ("The peer at its best", theirs, "#9aa4ad", BAR / 2),
    ):
        bars = axes.barh([row + shift for row in rows], speeds, BAR, color=color, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(rows, LABELS.values())
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("tokens a second, on 2 cores")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(sys.argv[2], metadata={"Date": None})
