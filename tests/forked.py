"""The program in a process of its own, forked from one that has already imported it.

Starting Python and importing take most of a command's time. Tests of start-up, signals and terminals still
start a new interpreter.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

from mcpledger.cli.app import build, main

build()
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "httpx", "httpcore", "psutil", "jsonschema", "mcp.client.oauth"])
_STREAMS = ("stdin", "stdout", "stderr")


def run_program(args, stdin):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in _STREAMS]
        files[0].write_text(stdin)
        process = _PROCESSES.Process(target=_become_program, args=(args, dict(os.environ), files))
        process.start()
        process.join(90)
        process.kill()
        return CompletedProcess(args, process.exitcode, *(file.read_text() for file in files[1:]))


def _become_program(args, environment, files):
    os.environ.clear()
    os.environ.update(environment)
    for number, (name, file) in enumerate(zip(_STREAMS, files, strict=True)):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT), number)
        setattr(sys, name, open(number, "w" if number else "r", encoding="utf-8", closefd=False))  # noqa: SIM115
    sys.argv = ["mcpledger", *args]
    main()
