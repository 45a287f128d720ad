"""One request as it runs: its tokens, its text and the rules that end it."""

import hashlib

from foretell.core.errors import AnswerError
from foretell.core.protocols import Logits
from foretell.core.results import FinishReason, Part, Piece, Result, Round, Score, as_message
from foretell.core.sampling import GREEDY, Sampler
from foretell.core.sequence import SequenceState
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Proposal
from foretell.engine.counters import Counters
from foretell.engine.request import Request
from foretell.engine.trace import trace_round
from foretell.text.stream import TextStream
from foretell.text.tokenizer import Tokenizer


class Generation:
    """Takes one token at a time, so stop rules and limits need not know of speculation."""

    def __init__(self, request: Request, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.request = request
        self._parser = request.parser(request.stop)
        self.sequence = SequenceState(
            tokens=list(request.prompt),
            prompt_length=len(request.prompt),
            limit=len(request.prompt) + request.max_tokens,
            ends=request.ends,
            vocab_size=vocab_size,
            sampler=Sampler(request.sampling, request.seed, request.choice, request.prompt),
            ratio_test=request.rejection and request.sampling.temperature > 0,
            chat=request.chat,
            traced=request.trace,
            prediction=request.prediction,
            grammar=request.grammar(self._parser) if request.grammar else None,
            scope=request.scope,
            instructions=request.instructions,
        )
        self.drafters: list[Drafter] = []
        self._offered = 0  # of the request's drafters, which may grow as a draft loads
        self.take_new_drafters()
        self.counters = Counters()
        # Lengths at which other prompts depart from this one, or are likeliest to.
        self.checkpoints = {len(request.prompt)}
        self.unsaved: set[int] = set()  # lengths at which its cache is yet to be written to disk
        self.error: Exception | None = None  # that ended it
        self.finish_reason: FinishReason | None = None
        # From the prompt's second token on. Those that nobody wants are filled in, so that a cached
        # prefix can be used for them.
        self._scores = [Score(0.0, {})] * (request.score_from - 1)
        self._owes_scores = 0 < request.score_from < len(request.prompt)
        self._reasoning_tokens = 0
        self._tokenizer = tokenizer
        continued = request.prompt if request.continues_prompt else ()
        self._stream = TextStream(tokenizer.decode, continued, request.tags)
        self._texts: list[str] = []  # for each new token
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._trace: list[Round] = []
        self._parts: list[Part] = []
        self._parsed: object = None
        self._identity, self._hashed = hashlib.sha256(), 0  # of so many tokens, for calls' ids
        self._delivered = self._parts_delivered = 0

    @property
    def decoding(self) -> bool:
        return bool(self._texts)

    @property
    def scoring(self) -> bool:
        """Whether the rows of its prompt need logits."""
        return bool(self.request.score_from) and not self.decoding

    @property
    def reusable(self) -> list[int]:
        """The tokens that a cached prefix may stand for, since no logits of theirs are needed."""
        return self.sequence.tokens[: len(self._scores) if self.scoring else -1]

    def take_new_drafters(self) -> None:
        fresh = self.request.drafters[self._offered :]
        self._offered += len(fresh)
        self.drafters += [each for each in fresh if each.serves(self.sequence)]

    def emit(self, token: int, logits: Logits, row: int) -> None:
        request, sequence = self.request, self.sequence
        sequence.tokens.append(token)
        sequence.sampler.append(token)
        if request.logprobs:
            score = self._score(token, logits, row)
            self._logprobs.append(score.logprob)
            self._top_logprobs.append(score.top)

        parser = self._parser
        self._parse("" if token in request.ends else self._stream.push(token), last=False)
        if parser.fault:
            raise AnswerError(parser.fault)
        self._reasoning_tokens += parser.reasoning
        if grammar := sequence.grammar:
            grammar.advance(token)
        complete = parser.complete or (grammar and grammar.complete)
        ended = token in request.ends or parser.stopped or complete
        if ended or len(sequence.tokens) == sequence.limit:
            self._parse("", last=True)
            self.finish_reason = "stop" if ended or parser.stopped else "length"
        self._texts.append(self._stream.release(parser.held))
        if self.finish_reason == "stop":
            self._check_reply()

    def score_prompt(self, start: int, count: int, logits: Logits) -> None:
        """The rows are those of `count` prompt tokens from `start` on."""
        following = enumerate(self.request.prompt[start + 1 : start + 1 + count])
        self._scores[start:] = [self._score(token, logits, row) for row, token in following]

    def end_round(self, proposal: Proposal, logits: Logits) -> None:
        self.counters.count(proposal)
        if self.request.trace:
            texts = self._texts[proposal.length - self.sequence.prompt_length :]
            self._trace.append(trace_round(proposal, logits, texts, self._tokenizer))

    def take_piece(self) -> Piece | None:
        """What has been emitted since the last piece. A prompt's scores come once, and alone."""
        if self._owes_scores and len(self._scores) == len(self.request.prompt) - 1:
            self._owes_scores = False
            return Piece("", [], prompt_scores=tuple(self._scores[self.request.score_from - 1 :]))
        new = slice(self._delivered, len(self._texts))
        if new.start == new.stop:
            return None
        parts = tuple(self._parts[self._parts_delivered :])
        self._delivered, self._parts_delivered = new.stop, len(self._parts)
        return Piece(
            text="".join(self._texts[new]),
            tokens=self.sequence.tokens[self.sequence.prompt_length + new.start :],
            result=self._result(self.finish_reason) if self.finish_reason else None,
            logprobs=self._logprobs[new] if self.request.logprobs else None,
            top_logprobs=self._top_logprobs[new] if self.request.top_logprobs else None,
            round=self._trace[-1] if self.request.trace else None,
            parts=parts,
        )

    def _parse(self, text: str, *, last: bool) -> None:
        for part in self._parser.push(text, last=last):
            self._parts.append(part._replace(id=self._call_id()) if part.kind == "call" else part)

    def _call_id(self) -> str:
        """As repeatable as the text."""
        tokens = self.sequence.tokens
        self._identity.update(repr((tokens[self._hashed :], self.request.choice)).encode())
        self._hashed = len(tokens)
        return "call_" + self._identity.hexdigest()[:24]

    def _check_reply(self) -> None:
        """For a reply that no limit cut off."""
        if self._parser.fault:
            raise AnswerError(self._parser.fault)
        if self.request.decode and not any(part.kind == "call" for part in self._parts):
            self._parsed = self.request.decode(self._parser.answer)

    def _score(self, token: int, logits: Logits, row: int) -> Score:
        count = self.request.top_logprobs
        top = logits.rank([row], [GREEDY], count)[0].tokens if count else []
        own, *others = logits.logprobs(row, [token, *top])
        return Score(own, dict(zip(top, others, strict=True)))

    def _result(self, finish_reason: FinishReason) -> Result:
        return Result(
            text="".join(self._texts),
            tokens=self.sequence.tokens[self.sequence.prompt_length :],
            finish_reason=finish_reason,
            stats=self.counters.stats(self.sequence),
            logprobs=self._logprobs if self.request.logprobs else None,
            top_logprobs=self._top_logprobs if self.request.top_logprobs else None,
            trace=self._trace if self.request.trace else None,
            message=as_message(self._parts),
            parsed=self._parsed,
            stop_string=self._parser.stopped,
            reasoning_tokens=self._reasoning_tokens,
        )
