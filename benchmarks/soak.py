"""2,000 requests to the 135M, a tenth of them malformed and a tenth dropped mid-stream."""

import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import urlopen

from engines import SMALL, Server

from foretell.bench.cases import load_cases

WORDS = " ".join(row.content for row in load_cases(None, None)).split()
MALFORMED = [
    {"prompt": None},
    {"prompt": [-1]},
    {"top_p": 7},
    {"n": 999},
    {"stop": 5},
    {"model": "x"},
]


def send(server, number):
    chance = random.Random(number)
    body = {"prompt": " ".join(chance.sample(WORDS, 6)), "max_tokens": 6, "temperature": 1}
    if number % 10 == 0:
        body |= chance.choice(MALFORMED)
    elif number % 10 == 1:
        body |= {"stream": True, "max_tokens": 4000, "ignore_eos": True}
    try:
        with server.post("/v1/completions", body) as response:
            response.readline()  # the whole answer, or a stream's first event
            return response.status
    except HTTPError as error:
        return error.code


def gauges(server):
    lines = urlopen(f"{server.url}/metrics").read().decode().splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))


command = [sys.executable, "-m", "foretell", "serve", "--model", SMALL, "--prefix-cache-mb", 64]
with Server(command) as server, ThreadPoolExecutor(8) as pool:
    for start in range(0, 2000, 250):
        statuses = Counter(pool.map(lambda n: send(server, n), range(start, start + 250)))
        time.sleep(0.5)
        now = gauges(server)
        print(
            f"{start + 250} requests: {dict(statuses)}, caches held {now['foretell_caches_held']}, "
            f"{float(now['process_resident_memory_bytes']) / 1e6:.0f} MB",
            flush=True,
        )
