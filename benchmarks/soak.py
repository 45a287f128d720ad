"""Many mixed requests, bad ones among them, to a tiny random model under a memory cap.

    python soak.py [REQUESTS]

The server runs without torch, which alone would pass the cap.
"""

import json
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import tokenizers
from engines import Server, serve_command
from safetensors.numpy import save_file

ADDRESS_SPACE = 2 * 10**9
FLAGS = ("--threads", 1, "--cache-memory", "2MB", "--client-timeout", 2, "--max-queue", 64)
WORDS = ["the", "tide", "comes", "in", "and", "goes", "out", "twice", "a", "day", "é", "🌊"]
TOOL = {"name": "tides", "parameters": {"properties": {"high": {"type": "boolean"}}}}
MALFORMED = [
    {"prompt": None},
    {"prompt": [-1]},
    {"prompt": [1.5] * 5000},
    {"prompt": "x" * 40_000},
    {"prompt": "x" * 1900},  # past the memory budget
    {"top_p": 7},
    {"n": 999},
    {"model": "x"},
    {"guided_regex": "("},
    {"guided_json": {"$ref": "#"}},
]


def save_model(folder: Path) -> None:
    generator, width, vocabulary = np.random.default_rng(0), 32, 258
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {f"layers.{n}.{name}": shape for n in range(4) for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (vocabulary, width), "norm": (width,)}
    weights = {
        f"model.{k}.weight": generator.random(v, np.float32) - 0.5 for k, v in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_hidden_layers": 4}
    config |= {"hidden_size": width, "intermediate_size": width, "num_attention_heads": 1}
    config |= {"max_position_embeddings": 2048, "tie_word_embeddings": True, "eos_token_id": 257}
    (folder / "config.json").write_text(json.dumps(config))
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    entries = {character: token for token, character in enumerate(sorted(level.alphabet()))}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(entries, []))
    words.pre_tokenizer, words.decoder = level, tokenizers.decoders.ByteLevel()
    words.add_special_tokens(["<s>", "</s>"])
    words.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def send(port: int, number: int, stalled: list[socket.socket]) -> str:
    """The status, or the way in which this client left."""
    chance = random.Random(number)
    text, kind = " ".join(chance.choices(WORDS, k=6)), chance.random()
    chat = {"messages": [{"role": "user", "content": text}]}
    route, body = chance.choice(
        [
            ("completions", {"prompt": text, "n": 2, "logprobs": 2, "echo": True}),
            ("completions", {"prompt": text, "guided_choice": ["high", "low"]}),
            ("chat/completions", chat | ({"tools": [TOOL]} if number % 20 == 0 else {})),
            ("responses", {"input": text}),
            ("messages", chat),
        ]
    )
    body |= {"max_tokens": 3, "temperature": 1, "stream": chance.random() < 0.3}
    if kind < 0.1:
        route, body = "completions", {"prompt": text} | chance.choice(MALFORMED)
    elif kind < 0.15:
        body |= {"stream": kind < 0.14, "max_tokens": 300, "ignore_eos": True}
    elif kind > 0.9995:  # a reply too large for the socket's buffers
        route, body = "completions", {"prompt": "a" * 500, "n": 16, "echo": True, "logprobs": 20}
        body["max_tokens"] = 0
    data = json.dumps(body).encode()
    length = 5 << 20 if 0.15 <= kind < 0.17 else len(data)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {length}"
    message = head.encode() + b"\r\n\r\n" + data
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    if kind > 0.99:  # in its headers, in its body, or before reading
        connection.sendall(message if kind > 0.9995 else message[: chance.choice([20, -5])])
        stalled.append(connection)
        return "stalled"
    with connection:
        connection.sendall(message)
        if 0.14 <= kind < 0.15:
            return "left"
        reply = connection.recv(4096)
        with suppress(ConnectionError):
            while not 0.1 <= kind < 0.14 and (more := connection.recv(1 << 16)):
                reply += more
    return "500 in a stream" if b"the server failed" in reply else reply[9:12].decode()


def main() -> None:
    total = int(sys.argv[1]) if sys.argv[1:] else 100_000
    slowest, done = [0.0], threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder))
        server = Server(["prlimit", f"--as={ADDRESS_SPACE}", *serve_command(folder, *FLAGS)])

    def watch() -> None:
        while not done.wait(0.1):
            start = time.monotonic()
            urlopen(f"{server.url}/health").close()
            slowest.append(time.monotonic() - start)

    port, statuses = int(server.url.rpartition(":")[2]), Counter[str]()
    with server, ThreadPoolExecutor(9) as pool:
        watcher = pool.submit(watch)
        try:
            for start in range(0, total, step := total // 10):
                stalled: list[socket.socket] = []
                numbers = range(start, start + step)
                statuses.update(pool.map(send, [port] * step, numbers, [stalled] * step))
                time.sleep(5)
                now = server.gauges()
                megabytes = now["process_resident_memory_bytes"] / 1e6
                held = f"{now['queue_places']:.0f} places, {now['process_open_fds']:.0f} files"
                health = f"slowest /health {max(slowest):.2f} s"
                print(f"{start + step} requests: {megabytes:.0f} MB, {held}, {health}", flush=True)
                for connection in stalled:
                    connection.close()
        finally:
            done.set()
        watcher.result()
    print(dict(sorted(statuses.items())))


if __name__ == "__main__":
    main()
