"""A program in a real pseudo-terminal, and what its screen shows."""

import contextlib
import os
import time

import pexpect
import pyte


class Terminal:
    def __init__(self, command, columns=80, rows=24, **environment):
        environment = os.environ | {"TERM": "xterm-256color", **environment}
        self.program = pexpect.spawn(
            command[0], [*map(str, command[1:])], env=environment, dimensions=(rows, columns)
        )
        self.screen = pyte.HistoryScreen(columns, rows, history=1000)
        self.screen.write_process_input = self.program.send
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        """With the lines that have scrolled away."""
        gone = (
            "".join(line[at].data for at in range(self.screen.columns))
            for line in self.screen.history.top
        )
        return "\n".join(line.rstrip() for line in (*gone, *self.screen.display)).rstrip()

    def wait(self, until, seconds=120):
        deadline = time.monotonic() + seconds
        while not until(self.text):
            assert time.monotonic() < deadline, self.text
            with contextlib.suppress(pexpect.TIMEOUT):
                self._stream.feed(self.program.read_nonblocking(1 << 16, 0.1))
        return self.text

    def enter(self, keys):
        """Types a turn at the prompt, and waits for the next prompt."""
        before = self.wait(lambda text: text.endswith("\n>"))
        self.program.send(keys + "\r")
        return self.wait(lambda text: text.endswith("\n>") and text != before)[len(before) - 1 :]
