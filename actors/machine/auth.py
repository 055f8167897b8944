"""When to refresh, when to ask for a person, and when to stop trying."""

from typing import Literal

from msgspec.structs import replace

from mcpledger.actors.machine import diagnosis, lifecycle, links, requests
from mcpledger.actors.machine.state import Link, Machine, Request
from mcpledger.actors.machine.transitions import BLOCKED, CONNECTING, enter
from mcpledger.events.effects import Authorize
from mcpledger.events.inputs import AccountChanged, Authorized, Lost, Rejected
from mcpledger.events.kinds.auth import CredentialsRenewed, NeedsAuth, SignedIn, SignedOut, StepUpNeeded
from mcpledger.events.kinds.lifecycle import Expired
from mcpledger.events.specs import Memory

_STEP_UPS_MAX = 2


def is_challenge(m: Machine, rejected: Rejected) -> bool:
    """A bare 403 is a firewall or a rule, and no sign-in mends that."""
    if rejected.status == 403:
        return m.spec.auth == "helper" or (m.spec.auth == "oauth" and _wants_scope(rejected))
    return rejected.status == 401


def challenged(m: Machine, link: Link, request: Request | None, rejected: Rejected) -> bool:
    """Returns whether better credentials are here or on their way, so that the work may be tried again."""
    credentials, reason = m.credentials, diagnosis.explain(rejected)
    if link is not m.link:
        return m.state in ("connected", *CONNECTING)
    if m.spec.auth in ("none", "static"):
        refusal = (
            "it refused the configured credentials" if m.spec.auth == "static" else "it wants credentials"
        )
        _abandon_link(m)
        lifecycle.fail(m, f"{refusal} ({reason}); check the entry's headers", "connection")
        return False
    is_outdated = request is not None and request.credentials < credentials.generation
    if link.phase == "ready" and (credentials.awaited or is_outdated):
        return True
    if m.now - credentials.renewed_at >= m.limits.stable_ms:
        credentials.renewals = credentials.step_ups = 0
    if _wants_scope(rejected) and m.spec.auth == "oauth":
        return _step_up(m, link, rejected)
    if credentials.renewals:
        # Some servers guard their stream differently from their calls; that costs only the stream.
        if request is None or request.purpose != "listen":
            _give_up(m, f"it refused new credentials too ({reason})")
        return False
    credentials.renewals += 1
    _authorize(m, link, "rejected", rejected.challenge.scope if rejected.challenge else "")
    return True


def renew_if_expired(m: Machine, link: Link) -> None:
    """Tokens are renewed when next needed, so an unused host asks nothing of the authorization server."""
    expires_at = m.credentials.expires_at
    if expires_at is not None and expires_at <= m.now and not m.credentials.awaited:
        m.events.append(Expired("token", "its lifetime is over"))
        _authorize(m, link, "expired", "")


def authorized(m: Machine, given: Authorized) -> None:
    credentials = m.credentials
    purpose = credentials.awaited
    if not purpose or given.round != credentials.round:
        return
    credentials.awaited, credentials.renewed_at = "", m.now
    credentials.expires_at = None if given.token_ms is None else m.now + given.token_ms
    is_connected = m.state == "connected"
    if given.outcome == "renewed":
        credentials.generation += 1
        if given.account is not None and given.account != m.spec.account:
            m.spec = replace(m.spec, account=given.account)
            m.events.append(SignedIn(given.account))
        m.events.append(CredentialsRenewed(given.detail))
        if m.link is None and m.retry_at is None:
            links.queue_attempt(m)
    elif is_connected and (purpose == "step-up" or given.outcome == "unreachable"):
        # The token still serves other calls, or may be renewed next time: only these calls pay.
        credentials.renewals = 0
        for call in [m.calls[number] for number in m.waiting]:
            if call.outcome == "refused":
                requests.give_up(m, call, given.detail)
    elif given.outcome == "needs-login":
        _give_up(m, given.detail)
    elif given.outcome == "refused":
        _abandon_link(m)
        lifecycle.fail(m, given.detail, "connection")
    elif m.link is None and m.retry_at is None:
        credentials.renewals = 0
        lifecycle.retry_or_fail(m, Lost(m.attempt, given.detail))


def account_changed(m: Machine, given: AccountChanged) -> None:
    m.spec = replace(m.spec, account=given.account)
    m.events.append(SignedIn(given.account, given.who) if given.account else SignedOut(given.who))
    # What one account was shown is not offered to the next.
    m.remember(Memory(m.known.revision, m.known.learned_at))
    if m.state in (*BLOCKED, "new", "idle", "closed"):
        return
    if given.account:
        links.cut_all(m, "signed in again")
        lifecycle.connect(m, "signed in")
    elif m.state in ("connected", *CONNECTING):
        links.cut_all(m, "signed out")
        m.credentials.awaited = ""
        enter(m, NeedsAuth("signed out"))


def _step_up(m: Machine, link: Link, rejected: Rejected) -> bool:
    scope = rejected.challenge.scope if rejected.challenge else ""
    m.events.append(StepUpNeeded(scope))
    if m.credentials.step_ups < _STEP_UPS_MAX:
        m.credentials.step_ups += 1
        _authorize(m, link, "step-up", scope)
        return True
    if link.phase != "ready":
        _give_up(m, f"it still wants a wider scope ({scope or 'unnamed'}) after {_STEP_UPS_MAX} sign-ins")
    return False


def _authorize(
    m: Machine, link: Link, purpose: Literal["rejected", "expired", "step-up"], scope: str
) -> None:
    credentials = m.credentials
    if link.phase != "ready":
        links.cut(m, link, "")
    if not credentials.awaited:
        credentials.round += 1
        credentials.awaited = purpose
        m.effects.append(Authorize(credentials.round, purpose, scope))


def _give_up(m: Machine, reason: str) -> None:
    _abandon_link(m)
    m.retry_at, m.credentials.awaited = None, ""
    if m.spec.auth == "oauth":
        enter(m, NeedsAuth(reason))
    else:
        lifecycle.fail(m, reason, "connection")


def _abandon_link(m: Machine) -> None:
    # Other calls in flight will be refused as well, which is better known than left unknown.
    links.drain(m, "the server refused the credentials")


def _wants_scope(rejected: Rejected) -> bool:
    challenge = rejected.challenge
    return rejected.status == 403 and challenge is not None and challenge.error == "insufficient_scope"
