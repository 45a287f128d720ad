"""The Dockerfile's entry point, run outside a container."""

import json
import re
import subprocess
from pathlib import Path

import pytest

DOCKERFILE = (Path(__file__).parents[1] / "Dockerfile").read_text()


@pytest.fixture
def enter(tmp_path):
    (tmp_path / "foretell").write_text('#!/bin/sh\nprintf "%s\\n" "$FORETELL_API_KEY" "$@"')
    (tmp_path / "foretell").chmod(0o755)
    entry = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", DOCKERFILE)[1])

    def run(*words, **variables):
        variables["PATH"] = f"{tmp_path}:/bin"
        return subprocess.run([*entry, *words], env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("variables", [{}, {"FORETELL_API_KEY": ""}])
def test_it_does_not_start_without_a_key(enter, variables):
    ran = enter(**variables)
    assert (ran.returncode != 0, ran.stdout, "FORETELL_API_KEY" in ran.stderr) == (True, "", True)


def test_the_key_and_the_arguments_reach_the_server_as_text(enter):
    ran = enter("--model", "a b; $(c)", FORETELL_API_KEY="* $k")
    assert ran.stdout.splitlines() == ["* $k", "serve", "--host", "0.0.0.0", "--model", "a b; $(c)"]
