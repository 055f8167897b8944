"""A gateway's standard input. It does not import the SDK, so that it can be read before servers start."""

import json
import os
import threading
from io import BufferedReader

from mcpledger.actors.codec.encoder import META
from mcpledger.actors.codec.facts import object_at

_FIRST_MESSAGE_WAIT_S = 1


def open_stdin() -> BufferedReader:
    """Return a copy, since Python aborts if it exits while a thread is reading `sys.stdin`."""
    return os.fdopen(os.dup(0), "rb")


def may_have_roots(stdin: BufferedReader) -> bool:
    """Look at the client's first message, without taking it, so that servers are offered only what it has."""
    peeked: list[bytes] = []
    reader = threading.Thread(target=lambda: peeked.append(stdin.peek()), daemon=True)
    reader.start()
    reader.join(_FIRST_MESSAGE_WAIT_S)
    try:
        params = object_at(json.loads(peeked[0].partition(b"\n")[0]), "params")
    except (IndexError, ValueError, RecursionError):
        return True
    declared = params.get("capabilities", object_at(params, "_meta").get(f"{META}clientCapabilities"))
    return not isinstance(declared, dict) or declared.get("roots") is not None
