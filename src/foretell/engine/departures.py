"""Where later prompts are likeliest to leave this one. Recurrent states and sliding windows can go
back only to places that were chosen beforehand."""

from foretell.engine.request import Request

LEAST_SHARED = 24  # tokens that are worth sharing: about a pass's time
CHECKPOINT_TOKENS = 576  # between a recurrent model's saved states: three of the largest chunks
# Instructions often differ near their end, as by a date or a folder. With these distances from it,
# such a prompt reads again at most three times what follows the difference, and most of a long one
# is on the disk before the answer begins.
_BEFORE_END = (0, 128, 512, 2048)
_LEAST_STORED = 64  # tokens; stopping a chunk for fewer would slow the start of every short prompt


def landmarks(request: Request) -> set[int]:
    """The end of its instructions, as other chats with them do; and of its latest user's turn,
    where a template rewrites a tool loop. Failing the first, the end of its first message."""
    instructions = [request.instructions] * (request.instructions >= LEAST_SHARED)
    return {*(instructions or _message_ends(request)[:1]), request.user_end} - {0}


def checkpoints(request: Request) -> set[int]:
    """Those; after its last message, where a template rewrites the answer; before its last token,
    as the same prompt must; and anywhere else."""
    anywhere = range(0, len(request.prompt), CHECKPOINT_TOKENS)
    return {*landmarks(request), _last_message_end(request), len(request.prompt) - 1, *anywhere}


def stored(request: Request, *, is_dense: bool) -> set[int]:
    """Those worth keeping on disk, if what users said may go there."""
    places = {request.instructions - distance for distance in _BEFORE_END}
    places |= set() if is_dense else {request.user_end, _last_message_end(request)}
    return {at for at in places if at >= _LEAST_STORED}


def _last_message_end(request: Request) -> int:
    return max([request.user_end, *_message_ends(request)])


def _message_ends(request: Request) -> list[int]:
    return [at for at, token in enumerate(request.prompt, 1) if token in request.ends]
