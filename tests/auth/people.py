"""A person at a browser, and hosts on a guarded server."""

from contextlib import asynccontextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import trio

import mcpledger
from tests.support import events

_STORY = (
    "connected needs-auth failed expired credentials-renewed renewal-failed step-up-needed "
    "sign-in-started sign-in-failed signed-in signed-out tokens-revoked"
)


def visit(url):
    """Follows redirects. Returns the last page's status and text."""
    try:
        page = build_opener(ProxyHandler({})).open(url, timeout=20)
    except HTTPError as error:
        page = error
    with page:
        return page.status, page.read().decode()


async def browse(url):
    return await trio.to_thread.run_sync(visit, url)


async def consent(request):
    await browse(request.url)


@asynccontextmanager
async def guarded(authority, *, signed_in=False, oauth=None, entry=None, **options):
    """A ready host on the authority's server, which is named `s`, with all its tools allowed."""
    servers = {"s": authority.entry | {"oauth": oauth or {}} | (entry or {})}
    defaults = {"servers": servers, "allow": ["mcp__s"], "account": "default"}
    async with mcpledger.open_host(**defaults | options) as host:
        await host.wait_ready()
        if signed_in:
            await host.login("s", sign_in=consent)
            assert state(host) == "connected", host.status()
        yield host


def state(host, server="s"):
    return host.status()[server].state


def names(host):
    return [tool.name for tool in host.tools()]


def story(host):
    return " ".join(event.type for event in events(host, *_STORY.split()))


async def works(host, tool="read", server="s"):
    return (await host.call(f"mcp__{server}__{tool}")).text == f"did {tool}"
