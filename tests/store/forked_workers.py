"""Workers that are forked while their parent has the log open, and that outlive it. It prints the logs."""

import itertools
import json
import multiprocessing
import os
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import mcpledger.sync
from mcpledger.store.sqlite import SqliteLog


def add(a: int) -> int:
    return a + 1


def open_host(log):
    return mcpledger.sync.open_host(servers={}, functions=[add], allow=["add"], log=log)


@contextmanager
def only_an_iterator(log):
    with open_host(log) as host:
        events = host.events()
        next(events)
    with closing(events):
        yield


def only_a_reader(log):
    with open_host(log):
        return closing(SqliteLog(log))


def work(log, opened, parent_closed):
    with open_host(log) as host:
        host.call("add", {"a": 0})
        opened.set()
        assert parent_closed.wait(60)
        for number in range(5):
            host.call("add", {"a": number})
        os._exit(0)  # Closing the host could repair what the fork broke.


def with_os_fork(*args):
    if not (child := os.fork()):
        try:
            work(*args)
        finally:
            os._exit(1)
    return lambda: os.waitpid(child, 0)


def with_multiprocessing(*args):
    process = multiprocessing.get_context("fork").Process(target=work, args=args)
    process.start()
    return process.join


def main(folder):
    with open_host(folder / "imports.db") as host:  # The workers then inherit the imports.
        host.call("add", {"a": 0})
    logs = []
    holders, starters = (open_host, only_an_iterator, only_a_reader), (with_os_fork, with_multiprocessing)
    for hold, start in itertools.product(holders, starters):
        logs.append(log := folder / f"{hold.__name__}-{start.__name__}.db")
        opened, parent_closed = multiprocessing.Event(), multiprocessing.Event()
        with hold(log):
            join = start(log, opened, parent_closed)
            assert opened.wait(60)
        with closing(sqlite3.connect(log)) as last:  # If it finds no lock, it deletes the write-ahead log.
            last.execute("SELECT count(*) FROM records").fetchall()
        parent_closed.set()
        join()
    print(json.dumps(list(map(str, logs))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
