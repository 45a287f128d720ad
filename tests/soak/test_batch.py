"""`foretell batch` on a million rows. It runs only with SOAK=1."""

import json
import os
import subprocess
import sys
import time

import psutil
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("SOAK"), reason="SOAK is not set"),
]

STARTED_ROWS = 2000  # after which a new job is killed


def peak_memory(model, source, output, most_rows=None):
    command = [sys.executable, "-m", "foretell", "batch", source, "-o", output, "-m", model]
    flags, peak = ["--draft", "none", "--max-tokens", "1", "--threads", "1"], 0
    with subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            peak = max(peak, psutil.Process(job.pid).memory_info().rss)
            if most_rows and output.exists() and output.read_bytes().count(b"\n") > most_rows:
                job.kill()
            time.sleep(0.05)
    assert job.returncode == (-9 if most_rows else 0)
    return peak


def starting_and_resuming(model, folder, count):
    source, output = folder / f"{count}.csv", folder / f"{count}.out"
    with source.open("w") as file:
        file.write("id,prompt\n")
        file.writelines(f"{row},What follows {row}?\n" for row in range(count))
    starting = peak_memory(model, source, output, STARTED_ROWS)
    first = json.loads(output.read_text().split("\n")[0])
    with output.open("w") as file:  # all but the last 100 rows
        file.writelines(json.dumps(first | {"line": n}) + "\n" for n in range(2, count - 98))
    resuming = peak_memory(model, source, output)
    assert output.read_bytes().count(b"\n") == count
    return starting, resuming


def test_memory_does_not_grow_with_the_rows(target, tmp_path):
    few, many = (starting_and_resuming(target, tmp_path, count) for count in (100_000, 1_000_000))
    assert many == pytest.approx(few, rel=0.05)
