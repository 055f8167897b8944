"""Replay on several cores says exactly what replay on one does."""

import os
from contextlib import closing

import pytest
import trio

import mcpledger
from mcpledger.replay import parallel
from mcpledger.replay.bundle import open_recording, save_bundle
from mcpledger.replay.replayer import replay_rows
from mcpledger.testing import FaultyServer
from tests.store.logs import sql

pytestmark = pytest.mark.unreplayable


@pytest.fixture
def log(scratch, monkeypatch, tmp_path):
    """Three hosts write at once, so every cut falls in the middle of a segment and of a call."""
    monkeypatch.setattr(parallel, "PART_RECORDS", 20)
    monkeypatch.setattr(parallel, "_PARTS_MIN", 2)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    path = tmp_path / "shared.db"

    async def live(entry, calls):
        async def keep_calling():
            for _ in range(calls):
                await host.call("mcp__db__echo", {"text": "x"})

        options = {"allow": ["mcp__db"], "log": path, "limits": {"segment_bytes": 1}}
        async with mcpledger.open_host(servers={"db": entry}, **options) as host, trio.open_nursery() as both:
            both.start_soon(keep_calling)
            both.start_soon(keep_calling)

    async def main():
        async with trio.open_nursery() as nursery:
            for calls in (5, 60, 90):
                nursery.start_soon(live, server.entry, calls)

    with FaultyServer() as server:
        trio.run(main)
    return path


def alone(path):
    with closing(open_recording(path)) as opened:
        assert len(parallel._part_bounds(opened)) > parallel._PARTS_MIN
        return replay_rows(opened.rows(), opened.page)


def edit(path, old, new, where="1"):
    sql(path, f"UPDATE records SET body = CAST(replace(body, ?, ?) AS BLOB) WHERE {where}", old, new)


def test_parts_add_up_to_the_whole(log):
    bundle = log.with_suffix(".jsonl")

    def compared():
        with closing(open_recording(log)) as opened:
            save_bundle(bundle, opened.rows(), opened.page)
        report = alone(log)
        assert parallel.replay_file(log) == parallel.replay_file(bundle) == report
        return report

    assert (compared().diverged, compared().skipped) == (0, 0)
    with closing(open_recording(log)) as opened:  # Where all match, no second pass is needed.
        assert parallel._replay_in_parallel(log, parallel._part_bounds(opened)) == alone(log)

    edit(log, '"outcome":"answered"', '"outcome":"unknown"', "seq % 50 = 0")
    assert compared().diverged > 1

    # A run that died, and one that has lost its checkpoints.
    sql(log, "DELETE FROM records WHERE instr(CAST(body AS TEXT), 'run-ended')")
    (longest,) = sql(log, "SELECT run FROM records GROUP BY run ORDER BY count(*) LIMIT 1 OFFSET 1")[0]
    sql(log, "DELETE FROM records WHERE seq IN (SELECT seq FROM segments WHERE run = ?)", longest)
    sql(log, "DELETE FROM segments WHERE run = ?", longest)
    report = alone(log)
    assert report.skipped > 200
    assert parallel.replay_file(log) == report


def test_other_rules_and_damage_are_told_as_on_one_core(log):
    edit(log, '"rules":1', '"rules":0')
    assert parallel.replay_file(log) == alone(log)
    edit(log, '"rules":0', '"rules":1')
    edit(log, '"time"', '"time', "seq IN (400, 500)")
    with pytest.raises(mcpledger.LogUnavailable, match="record 400 is damaged"):
        parallel.replay_file(log)
    second_run = sql(log, "SELECT min(seq) FROM segments GROUP BY run ORDER BY 1")[1][0]
    sql(log, "UPDATE records SET body = x'00' WHERE seq = ?", second_run)
    with pytest.raises(mcpledger.LogUnavailable, match=f"record {second_run} is damaged"):
        parallel.replay_file(log)
