"""A server keeps its clients apart."""

import ipaddress
import json

import pytest
from server.test_guards import fetch

from foretell.server import listener
from foretell.server.routes import ROUTES
from foretell.settings.spec import EngineConfig

import tiny

CHAT = [{"role": "user", "content": tiny.TEXT}]
BODIES = {
    "/v1/completions": {"prompt": tiny.TEXT},
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/responses": {"input": CHAT},
    "/v1/messages": {"messages": CHAT},
}


def status(url, host, route="/v1/models"):
    return fetch(url, None, route, "GET", Host=host)[0]


def test_a_foreign_host_is_refused_on_every_route_but_health(start):
    url, host = start().url, "rebound.example:8000"
    for route in (*ROUTES, "/v1/models", "/v1/models/tiny", "/metrics", "/openapi.json", "/none"):
        code, text, _ = fetch(url, {}, route, "POST" if route in ROUTES else "GET", Host=host)
        assert (code, "--allow-host" in json.loads(text)["error"]["message"]) == (403, True)
    assert status(url, host, "/health") == 200


def test_which_hosts_are_allowed(start):
    url = start(hosts=("llm.example",)).url
    own = ["localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.9:8", "[::1]", "[::1]:8000"]
    foreign = ["localhost.example", "127.0.0.1.example", "notlocalhost", "10.0.0.1", "[::2]:8000"]
    foreign += ["", "a@localhost", "localhost:x", "0.0.0.0", "a.llm.example"]
    assert {status(url, host) for host in (*own, "LLM.example:443")} == {200}
    assert {status(url, host) for host in foreign} == {403}
    assert status(start(hosts=("*",)).url, "any.example") == 200


def test_the_command_reads_allow_host(command, target, monkeypatch):
    def hosts(*flags):
        seen = []

        def record(app, settings):
            seen.append(settings.hosts)
            raise SystemExit

        monkeypatch.setattr(listener, "new_server", record)
        ran = command("serve", "-m", target, "--draft", "none", "--port", 0, *flags)
        return seen[0] if seen else ran.err

    assert hosts() == ("127.0.0.1",)
    assert hosts("--allow-host", "LLM.example:8443") == ("127.0.0.1", "llm.example")
    assert "--allow-host must be a name" in hosts("--allow-host", "https://llm.example")
    # As on a public address, without listening on one.
    monkeypatch.setattr(ipaddress.IPv4Address, "is_loopback", False)
    assert hosts() == ("*",)
    assert hosts("--allow-host", "llm.example") == ("127.0.0.1", "llm.example")


def cached(url, route, fields=None, **headers):
    body = BODIES[route] | {"max_tokens": 1} | (fields or {})
    usage = json.loads(fetch(url, body, route, **headers)[1])["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("route", BODIES)
def test_a_client_reuses_its_own_prefix_and_no_others(start, route):
    url = start().url
    names = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
    clients = [({}, {}), ({}, {"Authorization": "Basic a"}), ({}, {"x-api-key": "c"})]
    for value in "ab":
        clients += [({}, {"Authorization": f"Bearer {value}"})]
        clients += [({name: value}, {}) for name in names]
        clients += [({"user": "a"}, {"Authorization": f"Bearer {value}"})]
        clients += [({"user": "a", "cache_salt": value}, {})]
        clients += [({"metadata": {"user_id": value}}, {})] * (route == "/v1/messages")
    for fields, headers in clients:
        assert cached(url, route, fields, **headers) == 0
        assert cached(url, route, fields, **headers) > 20


def test_what_changes_from_turn_to_turn_does_not_part_a_client_from_its_prefix(start):
    url, route = start().url, "/v1/responses"
    cached(url, route, {"client_metadata": {"turn_id": "1"}}, Authorization="Bearer a")
    assert cached(url, route, {"client_metadata": {"turn_id": "2"}}, **{"x-api-key": "a"}) > 20


def test_without_sharing_not_even_one_client_shares(start):
    url = start(config=EngineConfig(prefix_bytes=1 << 26, across_requests=False)).url
    assert [cached(url, "/v1/completions", {"user": "a"}) for _ in range(2)] == [0, 0]
