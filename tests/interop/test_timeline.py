"""The timeline in headless Chromium, used with a mouse as a person would."""

import json

import pytest

from mcpledger.audit.reader import Scope, Walk
from mcpledger.audit.timeline import timeline_page
from mcpledger.events.kinds import lifecycle, traffic
from mcpledger.store.sqlite import SqliteLog
from tests.interop.devtools import chromium
from tests.store.logs import TUESDAY, Scribe, connected, path

__all__ = ["path"]

MARKUP = '</script><img src=x onerror="document.title=1"><!-- $data \x1b[2J'
FAULT_RED = {"light": [212, 59, 59], "dark": [214, 69, 69]}


@pytest.fixture
def tab(scratch):
    with chromium(scratch.home / "profile") as opened:
        yield opened
        assert opened.seen("Runtime.exceptionThrown", "Log.entryAdded") == []
        assert len(opened.seen("Network.requestWillBeSent")) == 1


def page_of(path):
    file = path.with_suffix(".html")
    file.write_text(timeline_page(Walk(SqliteLog(path), Scope())).html, "utf-8")
    return file


def point(tab, selector, share=0.5):
    box = tab.evaluate(f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()")
    return box["x"] + box["width"] * share, box["y"] + box["height"] * 0.46


def settle(tab):
    tab.evaluate("new Promise((done) => setTimeout(done, 200))")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_failure_is_red_and_a_click_shows_its_cause_as_text(path, tab, scheme):
    scribe = Scribe(path, "a", TUESDAY).connect("db").connect(f"z{MARKUP}").wait(10_000).call("db", MARKUP)
    scribe.wait(50_000).say("db", lifecycle.Failed(MARKUP, "connection", 3, "out of memory")).wait(
        40_000
    ).close()
    tab.open(page_of(path), scheme)
    db = "#lanes .lane:nth-child(2) canvas"
    pixel = "(canvas) => [...canvas.getContext('2d').getImageData(canvas.width * 0.9, 16, 1, 1).data]"
    assert tab.evaluate(f"({pixel})(document.querySelector('{db}'))")[:3] == FAULT_RED[scheme]
    tab.click(*point(tab, db, 0.8))
    detail = tab.text("#detail")
    assert all(
        words in detail for words in ("db: failed", MARKUP[:-5], "\\u001b[2J", "out of memory", "40 s")
    )
    assert tab.evaluate("[document.title, document.images.length]") == ["mcpledger timeline", 0]


def test_zoom_filter_and_stepping_among_100_000_events(path, tab):
    scribe = Scribe(path, "a", TUESDAY)
    for server in "abcde":
        scribe.connect(server)
    for number in range(100_000):
        scribe.wait(10).journal.observe(
            "abcde"[number % 5], traffic.CallEnded(number, "query", "answered", 5)
        )
        if number == 70_000:
            scribe.say("c", lifecycle.Reconnecting("the needle")).wait(100).say("c", connected())
    scribe.close()
    tab.open(page_of(path))
    assert "5 servers · 100,000 calls · 1 problem" in tab.text("#summary")
    assert tab.evaluate("document.querySelectorAll('*').length") < 2_000
    tab.click(*point(tab, "#next"))
    assert "the needle" in tab.text("#detail")
    for _ in range(10):
        tab.click(*point(tab, "#in"))
    settle(tab)
    assert 80 < int(tab.text("#count").split()[0]) < 120
    tab.click(*point(tab, "#fit"))
    tab.click(*point(tab, "#filter"))
    tab.send("Input.insertText", text="NEEDLE")
    settle(tab)
    assert (tab.text("#count"), tab.text("#lanes").split()[0]) == ("1 in view", "c")
    assert tab.evaluate("document.querySelectorAll('#lanes .lane:not([hidden])').length") == 1


def test_short_runs_weeks_apart_each_get_room(path, tab):
    for week in range(3):
        Scribe(path, f"run-{week}", TUESDAY + week * 604_800_000).connect("db").wait(2_000).close()
    tab.open(page_of(path))
    for week, share in enumerate((0.17, 0.5, 0.83)):
        tab.click(*point(tab, "#lanes .lane:nth-child(2) canvas", share))
        assert f"run-{week}" in tab.text("#detail")
