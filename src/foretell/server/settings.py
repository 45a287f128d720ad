"""How a server is set up, and the limits that it states."""

from dataclasses import dataclass, field

from foretell.settings.options import Options

MOST_BODY_BYTES = 4 << 20
MOST_CHOICES = 32  # n, times the number of prompts
MOST_STOPS = 16
MOST_STOP_CHARACTERS = 256
MOST_TOP_LOGPROBS = 20
MOST_COUNTED_TOKENS = 1 << 20
GRACE_SECONDS = 25  # for running requests, after SIGTERM


@dataclass(frozen=True)
class Settings:
    name: str  # of the model, as clients know it
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # of web pages that may call it
    max_queue: int = 128  # choices that are being read, are waiting or running, or are being sent
    client_timeout: float = 60  # seconds for a body to arrive, or for a reply to move on
    defaults: Options = field(default_factory=Options)  # for requests that do not say
    inline_reasoning: bool = False
    hosts: tuple[str, ...] = ()  # names that it answers to besides loopback's; "*" is any
    has_one_client: bool = False  # so all requests share caches, whatever they call themselves
