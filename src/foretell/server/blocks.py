"""A reply as a list of blocks, each of reasoning, content or one call, for APIs that have them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from foretell.core.results import PartKind, Piece
from foretell.engine.request import Request
from foretell.server.encoding import Json
from foretell.server.replies import Reply, Serving


@dataclass
class Block:
    index: int
    kind: PartKind
    name: str = ""  # of a call, as is the id
    id: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # it is the last of a reply that reached its limit, so it may not be whole

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)

    @property
    def is_cut_call(self) -> bool:
        return self.is_cut and self.kind == "call"


class BlocksReply(Reply):
    """Agents run a call as soon as its block is closed, so one that is cut off never is."""

    def __init__(self, serving: Serving, *requests: Request) -> None:
        """It has one request, or none if that was refused."""
        super().__init__(serving, requests)
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def added(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    def advance(self, index: int, piece: Piece) -> Iterator[Json]:
        unsent = ""
        for kind, text, call_id in piece.parts:
            if kind == "call" or (kind != "arguments" and not self._is_in(kind)):
                yield from self._close(unsent)
                name, text, unsent = (text, "", "") if kind == "call" else ("", text, "")
                self.blocks.append(Block(len(self.blocks), kind, name, call_id))
                yield from self.opened(self.blocks[-1])
            self.blocks[-1].pieces.append(text)
            unsent += text
        if piece.result and not self.blocks:  # clients expect at least an empty text
            self.blocks.append(Block(0, "content"))
            yield from self.opened(self.blocks[0])
        if piece.result:
            self.blocks[-1].is_cut = piece.result.finish_reason == "length"
            yield from self._close(unsent)
        elif unsent:
            yield from self.added(self.blocks[-1], unsent)

    def _is_in(self, kind: PartKind) -> bool:
        return bool(self.blocks) and self.blocks[-1].kind == kind

    def _close(self, unsent: str) -> Iterator[Json]:
        if unsent:
            yield from self.added(self.blocks[-1], unsent)
        if self.blocks and not self.blocks[-1].is_cut_call:
            yield from self.closed(self.blocks[-1])
