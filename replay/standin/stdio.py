"""A played server on this process's standard streams."""

import itertools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TextIO

import trio
from msgspec import json

from mcpledger.events import inputs
from mcpledger.events.kinds.traffic import Noise, Stderr
from mcpledger.events.limits import Limits
from mcpledger.replay.standin.messages import MessageTranslator, error_message, parse, question_answered
from mcpledger.replay.standin.peer import RESUME, Line, Peer, PeerOutput, PeerRequest
from mcpledger.replay.standin.transport import TrioAgenda

_LINGER_S = 1  # For answers that are still due when the input ends.
_STDERR_KEPT = 64 * 1024
_FATAL = ("SIGKILL", "SIGTERM", "SIGSEGV", "SIGABRT", "SIGBUS", "SIGHUP", "SIGINT", "SIGPIPE")


class StdioStandIn:
    """Writes a played server's output to stdout and stderr."""

    _line: Line

    def __init__(self, peer: Peer, for_terminal: Callable[[str], str]) -> None:
        self._peer, self._for_terminal = peer, for_terminal
        self._translator = MessageTranslator(peer.page)
        self._stderr_tail = ""

    async def serve(self) -> NoReturn:
        """Serve until the input ends or the recorded process did, and then exit in the same way."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python cannot shut down while a thread reads stdin.
        agenda = TrioAgenda()
        self._line = line = Line(1, "stdio", agenda, self._say)
        self._peer.open(line)
        numbers, size_max = itertools.count(1), Limits().message_bytes_max
        async with trio.open_nursery() as nursery:
            nursery.start_soon(agenda.run)
            while data := await trio.to_thread.run_sync(
                sys.stdin.buffer.readline, size_max, abandon_on_cancel=True
            ):
                message = parse(data) or {}
                if "method" in message:
                    self._peer.request(line, self._translator.remember(next(numbers), message))
                elif (question := question_answered(message)) is not None:
                    self._peer.answered(line, question)
            with trio.move_on_after(_LINGER_S):
                while agenda.next_at is not None:
                    await trio.sleep(0.01)
            _exit(0)

    def _say(self, output: PeerOutput, payload: str | None) -> None:
        match output:
            case inputs.Lost(stderr=stderr, exit_code=exit_code):
                unwritten = (
                    text for text in stderr.splitlines(True) if text.strip() not in self._stderr_tail
                )
                self._write(sys.stderr, "".join(unwritten) if self._stderr_tail else stderr)
                _exit(1 if exit_code is None else exit_code)
            case inputs.Broken(_, request, resumable=True):
                self._peer.request(self._line, PeerRequest(request, RESUME))
            case inputs.Broken():
                _exit(1)  # Recorded over HTTP. One pipe has no other way to break.
            case inputs.Rejected(_, request, status, text, error):
                if (their_id := self._translator.their_id(request)) is not None:
                    refusal = error or inputs.RpcError(-32000, f"HTTP {status}: {text}")
                    self._send(json.encode(error_message(their_id, refusal)))
            case Stderr(text):
                self._stderr_tail = (self._stderr_tail + text)[-_STDERR_KEPT:]
                self._write(sys.stderr, text)
            case Noise(text):
                self._write(sys.stdout, text)
            case _:
                self._send(self._translator.render(output, payload))

    def _send(self, message: bytes | None) -> None:
        if message:
            self._write(sys.stdout, message.decode() + "\n")

    def _write(self, stream: TextIO, text: str) -> None:
        with suppress(OSError):
            stream.buffer.write((self._for_terminal(text) if stream.isatty() else text).encode())
            stream.buffer.flush()


def _exit(status: int) -> NoReturn:
    """Exit at once, since a thread is still reading the input. A negative status is a signal."""
    if status < 0 and -status in [getattr(signal, name, None) for name in _FATAL]:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status if 0 <= status < 256 else 1)
