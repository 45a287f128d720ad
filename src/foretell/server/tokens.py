"""/tokenize and /detokenize, with both vLLM's and llama.cpp's fields."""

from pydantic import StrictInt

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.server.bodies import Many, Named
from foretell.server.chat import ChatBody, Message
from foretell.server.encoding import Json
from foretell.server.replies import Serving


class TokenizeBody(ChatBody):
    messages: Many[Message] = []  # noqa: RUF012 (pydantic copies it)
    prompt: str | None = None  # with special tokens added by default, as in vLLM
    content: str | None = None  # without, as in llama.cpp
    add_special_tokens: bool = True
    add_special: bool = False


class DetokenizeBody(Named):
    tokens: Many[StrictInt]


def tokenize(serving: Serving, body: TokenizeBody) -> Json:
    requests = serving.model.requests
    if body.messages:
        tokens = serving.counter.begin(body.turns(), serving.options(body)).prompt
    elif (text := body.content if body.prompt is None else body.prompt) is not None:
        special = body.add_special if body.prompt is None else body.add_special_tokens
        tokens = tuple(serving.counter.encode("text", text, special=special))
    else:
        raise ForetellError("give prompt, content or messages")
    return {"tokens": iter(tokens), "count": len(tokens), "max_model_len": requests.context}


def detokenize(serving: Serving, body: DetokenizeBody) -> Json:
    requests = serving.model.requests
    tokens = [
        checks.integer("a token id", each, 0, requests.vocab_size - 1) for each in body.tokens
    ]
    return dict.fromkeys(("prompt", "content"), requests.tokenizer.decode(tokens, special=True))
