"""The peak memory of `foretell batch` by the rows of its input, starting and resuming.

A started job is killed after 2,000 answers. Its output is then filled in up to the last 100 rows.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from soak import save_model


def peak_megabytes(folder: Path, source: Path, output: Path, most_rows: float) -> float:
    command = [sys.executable, "-m", "foretell", "batch", source, "-o", output, "-m", folder]
    job = subprocess.Popen(
        [*command, "--max-tokens", "1", "--threads", "1"], stderr=subprocess.DEVNULL
    )
    while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
        time.sleep(0.2)
        if most_rows and output.exists() and output.read_bytes().count(b"\n") > most_rows:
            os.kill(job.pid, 9)
    assert most_rows or ended[1] == 0
    return ended[2].ru_maxrss / 1000


with tempfile.TemporaryDirectory() as name:
    save_model(folder := Path(name))
    for count in (100_000, 1_000_000):
        source, output = folder / f"{count}.csv", folder / f"{count}.out"
        with source.open("w") as file:
            file.write("id,prompt\n")
            file.writelines(f"{row},What follows {row}?\n" for row in range(count))
        starting = peak_megabytes(folder, source, output, 2000)
        first = json.loads(output.read_text().split("\n")[0])
        with output.open("w") as file:
            file.writelines(json.dumps(first | {"line": n}) + "\n" for n in range(2, count - 98))
        resuming = peak_megabytes(folder, source, output, 0)
        print(f"{count} rows: {starting:.0f} MB starting, {resuming:.0f} MB resuming", flush=True)
