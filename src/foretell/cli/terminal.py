"""Writing to a terminal. Text from models and users is never taken as markup or control codes."""

import logging
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style
from rich.table import Table
from rich.text import Text

from foretell.core.results import TARGET, TINTS, Piece, Progress, Result, Round, Stats

_BAR_CELLS = 24
_DIM = Style(dim=True)
_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


def visible(text: str) -> str:
    return text.translate(_CONTROLS)


def note(text: str, *, dim: bool = False) -> None:
    style = _DIM if dim and sys.stderr.isatty() else Style()
    print(style.render(visible(text)), file=sys.stderr, flush=True)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def log_notes() -> None:
    """Send the library's log to standard error."""
    log = logging.getLogger("foretell")
    log.setLevel(logging.INFO)
    log.handlers = [NoteHandler()]


def figure(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else format(value, form) + unit


def summary(stats: Stats) -> str:
    return (
        f"{stats.new_tokens} tokens, {figure(stats.tokens_per_second, '.1f')} tokens/s, "
        f"{figure(stats.tokens_per_pass, '.2f')} tokens/pass, "
        f"acceptance {figure(stats.acceptance_rate, '.0%')}"
    )


def show_prefill(progress: Progress) -> None:
    """A bar on a terminal, which is gone once the prompt has been read."""
    if sys.stderr.isatty():
        filled = _BAR_CELLS * progress.done // progress.total
        line = f"Reading [{'#' * filled:{_BAR_CELLS}}] {progress}"
        shown = line[: shutil.get_terminal_size().columns - 1] * (progress.done < progress.total)
        print(f"\r{shown}\x1b[K", end="", file=sys.stderr, flush=True)


def note_limit(result: Result, context: int) -> None:
    if result.finish_reason == "length":
        is_full = result.stats.prompt_tokens + result.stats.new_tokens >= context
        limit = f"the end of the context, {context} tokens" if is_full else "--max-tokens"
        note(f"The answer was cut off by {limit}")


def print_table(
    title: str, headers: Sequence[str], rows: Iterable[Sequence[str]], piped_width: int = 200
) -> None:
    table = Table(
        *headers, title=Text(visible(title)), title_justify="left", box=None, pad_edge=False
    )
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(visible(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else piped_width).print(table, "")


def with_reasoning_shown(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Reasoning goes to standard error, dimmed, before each piece is passed on."""
    style, reasoning = _DIM if sys.stderr.isatty() else Style(), False
    for piece in pieces:
        reasoning |= bool(piece.reasoning)
        text = style.render(visible(piece.reasoning))
        if reasoning and (piece.content or piece.result):
            text, reasoning = text + "\n\n", False
        print(text, end="", file=sys.stderr, flush=True)
        yield piece


def show_answer(pieces: Iterable[Piece], *, color: bool, trace: bool) -> Result:
    """Stream the content. A pipe gets it exactly."""

    def write(text: str, source: str = TARGET) -> None:
        text = visible(text) if sys.stdout.isatty() or color else text
        tint = Style(color=TINTS.get(source))
        print(tint.render(text, color_system=ColorSystem.EIGHT_BIT), end="", flush=True)

    try:
        for number, piece in enumerate(with_reasoning_shown(pieces)):
            if color and piece.round and piece.content == piece.text:
                for emitted in piece.round.emitted:
                    write(emitted.text, emitted.source)
            else:
                write(piece.content)
            if trace and piece.round and number:
                note(_round_lines(number, piece.round))
    finally:
        print(flush=True)
    assert piece.result
    return piece.result


def _round_lines(number: int, traced: Round) -> str:
    lines = [f"\nround {number}"]
    depths = {-1: 0}
    for index, guess in enumerate(traced.guesses):
        depths[index] = depths[guess.parent] + 1
        lines.append(
            f"  {depths[index]:>2} {guess.text!r:<18} {guess.source:<10} "
            f"draft {figure(guess.draft_probability, '.3f'):<5}  "
            f"target {guess.target_probability:.3f}  {guess.verdict}"
        )
    if (last := traced.emitted[-1]).source == TARGET:
        accepted = [i for i, guess in enumerate(traced.guesses) if guess.verdict == "accepted"]
        replaces = any(guess.parent == [-1, *accepted][-1] for guess in traced.guesses)
        lines.append(f"     {last.text!r:<18} {'replacement' if replaces else 'from the target'}")
    return "\n".join(lines)
