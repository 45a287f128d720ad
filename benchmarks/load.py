"""The server under 1, 2, 4 and 8 clients, beside itself with drafting off and beside llama-server.

Throughput is all the clients' tokens after their first, over the time during which any of them was
decoding. The prompts are short and of like length, and every answer is seeded and of one length.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from engines import THREADS, LlamaServer, Server
from suites import llama_drafts

import foretell
from foretell.bench.cases import WARM_UP, load_cases

CLIENTS = (1, 2, 4, 8)
SETTINGS = {"max_tokens": 64, "temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
SETTINGS |= {"ignore_eos": True}


def chat(text):
    return [{"role": "user", "content": text}]


def ask(server, text, extra):
    """The answer, and when its first and last tokens came."""
    body = {"messages": chat(text), "stream": True, "cache_prompt": False, **SETTINGS, **extra}
    pieces, times = [], []
    with server.post("/v1/chat/completions", body) as events:
        for line in events:
            if line.startswith(b"data: {"):
                times.append(time.perf_counter())
                pieces += [c["delta"].get("content") or "" for c in json.loads(line[6:])["choices"]]
    return "".join(pieces), times[0], times[-1]


def wave(server, texts, extra):
    with ThreadPoolExecutor(len(texts)) as pool:
        answers, firsts, lasts = zip(*pool.map(lambda t: ask(server, t, extra), texts), strict=True)
    return answers, max(lasts) - min(firsts)


def speed(requests, seconds):
    return requests * (SETTINGS["max_tokens"] - 1) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder given to setup_peers.sh")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=CLIENTS)
    parser.add_argument("--no-peer", action="store_true", help="leave llama-server out")
    arguments = parser.parse_args()
    short = (row.content for row in load_cases(arguments.prompts, 200) if len(row.content) < 200)

    with ExitStack() as stack:
        llm = stack.enter_context(foretell.load(threads=THREADS, device="cpu"))
        command = [sys.executable, "-m", "foretell", "serve", "--threads", THREADS]
        own = stack.enter_context(Server([*command, "--prefix-cache-mb", 0]))
        servers = {"Foretell": (own, {}), "Foretell, drafting off": (own, {"draft": "none"})}
        peers = {"llama-server": "", "llama-server, drafting": llama_drafts(7, 0.4)}
        for name, flags in () if arguments.no_peer else peers.items():
            llama = LlamaServer(arguments.peers, "bf16", flags, max(arguments.clients), context=256)
            servers[name] = (stack.enter_context(llama), {})
        for server, extra in servers.values():
            ask(server, WARM_UP, extra)
        llm.generate(chat(WARM_UP), **SETTINGS)

        print("| Clients | " + " | ".join(servers) + " | Alone in the library | Same text |")
        print("|---" * (len(servers) + 3) + "|")
        for clients in arguments.clients:
            seconds, alone, same, count = dict.fromkeys(servers, 0.0), 0.0, 0, max(12, 3 * clients)
            for turn in range(count // clients):
                texts = [next(short) for _ in range(clients)]
                solo = [llm.generate(chat(text), **SETTINGS) for text in texts]
                alone += sum(result.stats.decode_seconds for result in solo)
                for name in list(servers)[:: -1 if turn % 2 else 1]:
                    server, extra = servers[name]
                    answers, taken = wave(server, texts, extra)
                    seconds[name] += taken
                    if server is own:
                        same += sum(a == s.text for a, s in zip(answers, solo, strict=True))
            cells = " | ".join(f"{speed(count, each):.1f}" for each in (*seconds.values(), alone))
            print(f"| {clients} | {cells} | {same}/{2 * count} |", flush=True)


if __name__ == "__main__":
    main()
