"""One request as it runs: its tokens, its text and the rules that end it."""

from collections.abc import Sequence
from typing import NamedTuple

from foretell.core.context import Context
from foretell.core.protocols import Logits
from foretell.core.results import FinishReason, Piece, Result, Round
from foretell.core.sampling import GREEDY, Sampler
from foretell.drafters.drafter import Drafter
from foretell.drafters.proposal import Proposal
from foretell.engine.accounts import Accounts
from foretell.engine.request import Request
from foretell.engine.tally import Tally
from foretell.engine.trace import trace_round
from foretell.text.stream import TextStream
from foretell.text.tokenizer import Tokenizer


class Score(NamedTuple):
    logprob: float
    top: dict[int, float]


class Generation:
    """It takes a token at a time and knows nothing of how they were guessed."""

    def __init__(
        self, request: Request, drafters: Sequence[Drafter], tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        self.request = request
        self.drafters = drafters
        self.accounts = Accounts(drafters)
        self.context = Context(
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
            grammar=request.grammar() if request.grammar else None,
            scope=request.scope,
        )
        self.tally = Tally()
        self.unread = len(request.prompt)  # tokens of its prompt, as the round began
        # Lengths at which other prompts depart from this one, or are likeliest to.
        self.checkpoints = {len(request.prompt)}
        self.error: Exception | None = None  # that ended it
        self.finish_reason: FinishReason | None = None
        self.prompt_scores: list[Score] = []  # from the prompt's second token on
        self._tokenizer = tokenizer
        continued = request.prompt if request.continues_prompt else ()
        self._stream = TextStream(tokenizer.decode, request.stop, continued)
        self._texts: list[str] = []  # for each new token
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._trace: list[Round] = []
        self._delivered = 0

    @property
    def decoding(self) -> bool:
        return bool(self._texts)

    @property
    def scoring(self) -> bool:
        """Whether the rows of its prompt need logits."""
        return self.request.score_prompt and not self.decoding

    def emit(self, token: int, logits: Logits, row: int) -> None:
        request, context = self.request, self.context
        context.tokens.append(token)
        context.sampler.append(token)
        if grammar := context.grammar:
            grammar.advance(token)
        if request.logprobs:
            score = self._score(token, logits, row)
            self._logprobs.append(score.logprob)
            self._top_logprobs.append(score.top)

        text = "" if token in request.ends else self._stream.push(token)
        if token in request.ends or self._stream.stopped or (grammar and grammar.complete):
            self.finish_reason = "stop"
        elif len(context.tokens) == context.limit:
            self.finish_reason = "length"
        self._texts.append(text + self._stream.flush() if self.finish_reason else text)

    def score_prompt(self, start: int, count: int, logits: Logits) -> None:
        """The rows are those of `count` prompt tokens from `start` on."""
        following = enumerate(self.request.prompt[start + 1 : start + 1 + count])
        self.prompt_scores[start:] = [self._score(token, logits, row) for row, token in following]

    def end_round(self, proposal: Proposal, logits: Logits) -> None:
        self.tally.count(proposal)
        if self.request.trace:
            texts = self._texts[proposal.length - self.context.prompt_length :]
            self._trace.append(trace_round(proposal, logits, texts, self._tokenizer))

    def take_piece(self) -> Piece | None:
        """What has been emitted since the last piece."""
        new = slice(self._delivered, len(self._texts))
        if new.start == new.stop:
            return None
        self._delivered = new.stop
        return Piece(
            text="".join(self._texts[new]),
            tokens=self.context.tokens[self.context.prompt_length + new.start :],
            result=self._result(self.finish_reason) if self.finish_reason else None,
            logprobs=self._logprobs[new] if self.request.logprobs else None,
            top_logprobs=self._top_logprobs[new] if self.request.top_logprobs else None,
            round=self._trace[-1] if self.request.trace else None,
        )

    def _score(self, token: int, logits: Logits, row: int) -> Score:
        count = self.request.top_logprobs
        top = logits.rank([row], [GREEDY], count)[0].tokens if count else []
        own, *others = logits.logprobs(row, [token, *top])
        return Score(own, dict(zip(top, others, strict=True)))

    def _result(self, finish_reason: FinishReason) -> Result:
        return Result(
            text="".join(self._texts),
            tokens=self.context.tokens[self.context.prompt_length :],
            finish_reason=finish_reason,
            stats=self.tally.stats(self.context),
            logprobs=self._logprobs if self.request.logprobs else None,
            top_logprobs=self._top_logprobs if self.request.top_logprobs else None,
            trace=self._trace if self.request.trace else None,
        )
