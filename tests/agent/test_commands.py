"""`call`'s form and progress bar, and the example."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.support import Fault, FaultyServer

pytestmark = pytest.mark.slow


def config_of(server):
    return "--mcp-config", json.dumps({"mcpServers": {"s": server.entry}})


def asking(params):
    needs = {
        "resultType": "input_required",
        "inputRequests": {"q": {"method": "elicitation/create", "params": params}},
    }
    return FaultyServer(Fault("tools/call", result=needs), era="modern")


def answers(server):
    return [call["params"]["inputResponses"]["q"] for call in server.received("tools/call")[1:]]


@contextmanager
def on_terminal(*args):
    """Yields the process, and a function that reads up to some text and then types."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mcpledger", *args]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)

        def after(wanted, typed=""):
            shown = b""
            with suppress(OSError):
                while wanted.encode() not in shown and (chunk := os.read(ours, 4096)):
                    shown += chunk
            assert wanted.encode() in shown, shown
            os.write(ours, typed.encode())
            return shown.decode(errors="replace")

        try:
            yield process, after
        finally:
            process.kill()
            os.close(ours)


def test_the_form_checks_each_field_and_lets_the_answers_be_edited(cli):
    """Defaults need only Enter, choices go by number or name, and the server's text stays text."""
    fields = {
        "age": {"type": "integer", "minimum": 18},
        "news": {"type": "boolean", "default": True},
        "size": {
            "type": "string",
            "oneOf": [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}],
        },
        "floors": {"type": "array", "items": {"enum": ["2", "1", "roof"]}},
        "note": {"type": "string"},
    }
    form = {"message": "Who?\x1b[2J", "requestedSchema": {"properties": fields, "required": ["age"]}}
    typed = ["y", "", "ten", "17", "36", "", "large", "1, 3", "", "e", "", "no", "", "", "", "y", ""]
    with asking(form) as server:
        done = cli("call", "mcp__s__echo", *config_of(server), stdin="\r\n".join(typed))
        content = {"age": 36, "news": False, "size": "l", "floors": ["1", "roof"]}
        assert answers(server) == [{"action": "accept", "content": content}]
    assert done.stdout == "echo\n" and "s asks: Who?\\x1b[2J" in done.stderr
    assert re.findall(r"It (.*)\.", done.stderr) == [
        "is required",
        "must be of type integer",
        "must be at least 18",
    ]


def test_with_nobody_there_a_question_is_cancelled(cli):
    """The end of input is no consent."""
    with asking({"mode": "url", "message": "Pay.", "url": "http://127.0.0.1/pay"}) as server:
        cli("call", "mcp__s__echo", *config_of(server))
        assert answers(server) == [{"action": "cancel"}]


def test_a_url_opens_only_after_consent(scratch, monkeypatch):
    """The whole address and its host are shown first. Ctrl-C at the next prompt ends the program cleanly."""
    browser, opened = scratch.home / "browser", scratch.home / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{opened}"\n')
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    url = "http://bank.test@127.0.0.1/pay?a=1"
    with (
        asking({"mode": "url", "message": "Pay.", "url": url}) as server,
        on_terminal("call", "mcp__s__echo", *config_of(server)) as (process, after),
    ):
        shown = re.sub(r"\x1b\[[\d;]*m", "", after("[y/N]"))
        assert url in shown and "That address is on 127.0.0.1." in shown and not opened.exists()
        after("", "y\n")
        after("Press Enter")
        assert opened.read_text() == url + "\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and answers(server) == []


def test_progress_shows_as_a_bar(monkeypatch):
    """With the server's message as plain text."""
    monkeypatch.setenv("TERM", "xterm")
    params = '{"progressToken": $ID, "progress": 3, "total": 4, "message": "[bold]packing"}'
    fault = Fault("tools/call", send=[f'{{"method": "notifications/progress", "params": {params}}}'])
    with (
        FaultyServer(fault) as server,
        on_terminal("call", "mcp__s__echo", *config_of(server)) as (process, after),
    ):
        shown = after("echo\r\n")
        assert "━" in shown and "3/4 [bold]packing" in shown and process.wait() == 0
