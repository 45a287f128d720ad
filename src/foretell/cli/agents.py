"""How each coding agent is connected to a server, with no change to the user's own settings.

The key goes in a variable or a private file, since other users can read a command's arguments.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_KEY = "FORETELL_API_KEY"
_PATIENCE_MILLISECONDS = str(3600 * 1000)  # a first prompt can take a processor many minutes


class Endpoint(NamedTuple):
    url: str  # without /v1
    key: str
    model: str
    context: int

    @property
    def answer_tokens(self) -> int:
        """Agents keep so much of the context free."""
        return min(self.context // 4, 16_384)


class Connection(NamedTuple):
    arguments: Sequence[str]
    variables: Mapping[str, str]
    files: Mapping[Path, str] = {}


def _codex(at: Endpoint, _: Path) -> Connection:
    provider = {
        "name": "Foretell",
        "base_url": f"{at.url}/v1",
        "wire_api": "responses",
        "env_key": _KEY,
    }
    settings = {
        "model": at.model,
        "model_provider": "foretell",
        "model_context_window": at.context,
        "web_search": "disabled",
        **{f"model_providers.foretell.{name}": value for name, value in provider.items()},
    }
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return Connection([word for pair in pairs for word in ("-c", pair)], {_KEY: at.key})


def _claude(at: Endpoint, folder: Path) -> Connection:
    """Variables in the user's settings would outrank those of the process, but not these."""
    roles = (f"ANTHROPIC_DEFAULT_{each}_MODEL" for each in ("OPUS", "SONNET", "HAIKU"))
    clouds = (f"CLAUDE_CODE_USE_{each}" for each in ("BEDROCK", "VERTEX", "FOUNDRY"))
    variables = {
        "ANTHROPIC_BASE_URL": at.url,
        "ANTHROPIC_AUTH_TOKEN": at.key,
        **dict.fromkeys(("ANTHROPIC_API_KEY", *clouds), ""),
        **dict.fromkeys(("ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *roles), at.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(at.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(at.answer_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(
            ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"), _PATIENCE_MILLISECONDS
        ),
    }
    file = folder / "claude-settings.json"
    return Connection(["--settings", str(file)], variables, {file: json.dumps({"env": variables})})


def _opencode(at: Endpoint, _: Path) -> Connection:
    provider = {
        "name": "Foretell",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{at.url}/v1", "apiKey": f"{{env:{_KEY}}}"},
        "models": {at.model: {"limit": {"context": at.context, "output": at.answer_tokens}}},
    }
    models = dict.fromkeys(("model", "small_model"), f"foretell/{at.model}")
    config = json.dumps({"provider": {"foretell": provider}, **models})
    return Connection([], {"OPENCODE_CONFIG_CONTENT": config, _KEY: at.key})


def _aider(at: Endpoint, folder: Path) -> Connection:
    """A project's .env would outrank the process's variables, but not a file that is named."""
    name, limits, secrets = f"openai/{at.model}", folder / "aider-models.json", folder / "aider.env"
    facts = {
        "max_input_tokens": at.context - at.answer_tokens,
        "max_output_tokens": at.answer_tokens,
        "litellm_provider": "openai",
        "mode": "chat",
    }
    flags = {
        **dict.fromkeys(("--model", "--weak-model", "--editor-model"), name),
        "--openai-api-base": f"{at.url}/v1",
        "--model-metadata-file": limits,
        "--env-file": secrets,
    }
    files = {
        limits: json.dumps({name: facts}),
        secrets: f"AIDER_OPENAI_API_KEY={json.dumps(at.key)}",
    }
    return Connection([f"{flag}={value}" for flag, value in flags.items()], {}, files)


# By the name of its program. The folder is for any files that it is given.
AGENTS: dict[str, Callable[[Endpoint, Path], Connection]] = {
    "codex": _codex,
    "claude": _claude,
    "opencode": _opencode,
    "aider": _aider,
}
