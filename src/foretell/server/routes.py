"""The routes that take a body: each one's kind of body, and what answers it."""

from collections.abc import Callable
from typing import Any

from foretell.server import chat, completions, messages, responses, tokens
from foretell.server.bodies import Named
from foretell.server.encoding import Json
from foretell.server.messages_body import MessagesBody
from foretell.server.replies import Reply, Serving
from foretell.server.responses_body import ResponsesBody

Route = Callable[[Serving, Any], Reply | Json]

ROUTES: dict[str, tuple[type[Named], Route]] = {
    "/v1/chat/completions": (chat.ChatBody, chat.chat),
    "/v1/completions": (completions.CompletionBody, completions.completion),
    "/v1/responses": (ResponsesBody, responses.responses),
    "/v1/messages": (MessagesBody, messages.messages),
    "/v1/messages/count_tokens": (MessagesBody, messages.count_tokens),
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
}
