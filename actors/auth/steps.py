"""The SDK's OAuth steps, adapted to our network settings, entries and error messages."""

import base64
import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.parse import quote, quote_plus, urlsplit

import httpx
import httpx2
import msgspec
import trio
from mcp.client import oauth

from mcpledger.actors.auth.failures import AuthFailure, Outcome
from mcpledger.actors.auth.settings import OAuthSettings, is_safe_url
from mcpledger.actors.auth.vault import Learn, Vault
from mcpledger.actors.transports import network
from mcpledger.actors.transports.base import Unusable
from mcpledger.events.redaction import Redactor
from mcpledger.events.version import __version__

HttpClients = Callable[[], httpx2.AsyncClient]

_FETCH_S = 30
_METADATA_BYTES_MAX = 256 * 1024
_SECRET_MEMBER = re.compile(
    r'"(?:access_token|refresh_token|id_token|client_secret|code_verifier)":\s*("(?:[^"\\]|\\.)*")'
)
# The SDK's advice names its own Python arguments.
_SDK_ADVICE = re.compile(r"\. [^.]*(ServerSettings|allow_insecure_http).*", re.DOTALL)
_ADVICE = {
    "insecure_server_url": "; OAuth needs https, except on this machine",
    "resource_mismatch": ". To fix: if you trust it, set oauth.resource",
    "scope_not_granted": ". To fix: check oauth.scopes",
    "client_rejected": ". To fix: check the client's id and its secret or key",
}
_CAUSES = {
    "access_denied": "consent was denied",
    "scope_excluded": "add it to oauth.scopes",
    "no_tokens": "nobody has signed in",
    "no_refresh_token": "its token has expired and cannot be refreshed",
    "issuer_not_listed": "it no longer names the authorization server that its client belongs to. "
    "To fix: if that is intended, set oauth.issuer",
}


class _ResourceMetadata(msgspec.Struct):
    """The parts of a server's protected resource metadata (RFC 9728) that `Steps` uses."""

    authorization_servers: tuple[str, ...] = ()
    scopes_supported: tuple[str, ...] = ()


class Steps(oauth.OAuthSteps):
    """The SDK's steps, with discovery and scopes as an entry's `oauth` object sets them."""

    def __init__(self, settings: OAuthSettings, *, is_provider: bool = False) -> None:
        """With `is_provider`, the sign-in is at an identity provider, and for no MCP server."""
        self._settings, self._is_provider = settings, is_provider
        self.issuer, self.scopes = "", list[str]()  # Of the last sign-in that was started.

    async def discover(self, ctx: oauth.StepContext, /) -> oauth.Discovery:
        assert ctx.http_client_factory is not None
        if self._is_provider:
            return await discover_provider(ctx.server_url, ctx.http_client_factory)
        if not self._settings.auth_server_metadata_url:
            return await super().discover(ctx)
        server = await _fetch_metadata(self._settings.auth_server_metadata_url, ctx.http_client_factory)
        # A client with endpoints of its own makes the SDK check the URLs and fetch nothing.
        bare = oauth.AuthorizationServerMetadata(issuer=server.issuer, token_endpoint=server.issuer)
        client = oauth.RegisteredClient(issuer=server.issuer, client_id="", metadata=bare)
        offline = oauth.ServerSettings(client=client, resource=ctx.settings.resource)
        found = await super().discover(replace(ctx, settings=offline))
        metadata = await _fetch_resource_metadata(ctx, ctx.http_client_factory)
        self._check_issuer(server.issuer, metadata)
        # A query may hold a key, and the resource goes to the issuer, the browser and perhaps a model.
        resource = ctx.settings.resource or found.resource.partition("?")[0]
        return oauth.Discovery(
            authorization_server=server, resource=resource, scopes=metadata.scopes_supported
        )

    def _check_issuer(self, claimed: str, metadata: _ResourceMetadata) -> None:
        """Clients and tokens are stored by issuer, so a document must not pose as another (RFC 8414)."""
        url, configured = self._settings.auth_server_metadata_url, self._settings.issuer
        expected = [configured] if configured else metadata.authorization_servers
        if claimed.rstrip("/") in [issuer.rstrip("/") for issuer in expected]:
            return
        if configured or urlsplit(claimed)[:2] != urlsplit(url)[:2]:
            raise oauth.OAuthError(
                f"its oauth.authServerMetadataUrl names the issuer {claimed!r:.200}, which is not "
                f"{configured or 'at that address or listed by the server'}. "
                "To fix: correct the URL, or set oauth.issuer if you trust that issuer"
            )

    async def select_scopes(self, ctx: oauth.StepContext, discovery: oauth.Discovery, /) -> list[str]:
        pinned, server = ctx.settings.scopes, discovery.authorization_server
        if pinned is not None and not ctx.settings.grant:
            scopes = [*pinned, *({"offline_access"} & set(server.scopes_supported))]
        else:
            scopes = await super().select_scopes(ctx, discovery)
        self.issuer, self.scopes = server.issuer, list(dict.fromkeys(scopes))
        return self.scopes


class RedactingTokenStore:
    """A token store that registers each secret with the redactor before anything can use or echo it."""

    def __init__(self, store: oauth.OAuthStore, vault: Vault) -> None:
        self._store, self._vault = store, vault

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        with self._storage_errors():
            return self._learn_secrets(await self._store.get(key))

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        with self._storage_errors():
            return await self._store.compare_and_set(key, expected, self._learn_secrets(value), ttl)

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            is_transient = isinstance(error, OSError | sqlite3.OperationalError)
            kind = oauth.OAuthUnavailableError if is_transient else oauth.OAuthError
            raise kind(f"the tokens in {self._vault.folder} cannot be used: {error}") from None

    def _learn_secrets(self, value: str | None) -> str | None:
        self._vault.learn(map(json.loads, _SECRET_MEMBER.findall(value or "")))
        return value


class _RoutedTransport(httpx2.AsyncBaseTransport):
    """Gives the SDK's requests the proxy and certificate authorities that the server's own requests use."""

    def __init__(self, routes: network.Network) -> None:
        self._routes = routes
        self._used: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            url, tls = self._routes.proxy_for(httpx.URL(str(request.url))), self._routes.tls_context()
        except (Unusable, httpx.InvalidURL) as error:
            raise httpx2.ConnectError(str(error)) from None
        proxy = httpx2.Proxy(str(url), ssl_context=tls if url.scheme == "https" else None) if url else None
        self._used.append(transport := httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy))
        return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._used:
            await transport.aclose()


def http_client(variables: Mapping[str, str]) -> httpx2.AsyncClient:
    transport = _RoutedTransport(network.Network(variables))
    agent = {"User-Agent": f"mcpledger/{__version__}"}
    return httpx2.AsyncClient(transport=transport, trust_env=False, headers=agent)


def registered(issuer: str, client_id: str, secret: str, learn: Learn) -> oauth.RegisteredClient:
    """A pre-registered client. Its secret is also redacted in form and Basic encoding, which errors echo."""
    if secret:
        pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"
        learn([secret, quote_plus(secret), base64.b64encode(pair.encode()).decode()])
    return oauth.RegisteredClient(issuer=issuer, client_id=client_id, client_secret=secret or None)


async def discover_provider(issuer: str, http: HttpClients) -> oauth.Discovery:
    server = await _fetch_metadata(f"{issuer.rstrip('/')}/.well-known/openid-configuration", http)
    if server.issuer.rstrip("/") != issuer.rstrip("/"):
        raise oauth.OAuthError(f"the identity provider {issuer} calls itself {server.issuer!r:.200}")
    return oauth.Discovery(authorization_server=server, resource=issuer)


@contextmanager
def as_auth_failure(redactor: Redactor) -> Iterator[None]:
    """Turn the SDK's errors into an `AuthFailure` that says what to do and holds no secret."""
    try:
        yield
    except oauth.OAuthError as error:
        outcome: Outcome = "refused"
        if isinstance(error, oauth.OAuthUnavailableError):
            outcome = "unreachable"
        elif isinstance(error, oauth.AuthorizationRequiredError) or error.reason == "too_many_authorizations":
            outcome = "needs-login"
        raise AuthFailure(redactor.redact(_describe(error, redactor)), outcome) from None
    except ValueError as error:  # It checks URLs more strictly than an entry's reader does.
        cause = redactor.redact(str(error).partition("\n")[0])
        raise AuthFailure(f"its oauth settings cannot be used: {cause}", "refused") from None


def _describe(error: oauth.OAuthError, redactor: Redactor) -> str:
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return (
            f"{error.issuer} registers no clients by itself. To fix: register one there with a redirect URI "
            f"like {error.redirect_uri}, and set oauth.clientId and oauth.callbackPort"
        )
    text = _CAUSES.get(error.reason) or _SDK_ADVICE.sub("", str(error))
    text = text[:1].lower() + text[1:] if text[1:2].islower() or text[1:2] == " " else text
    if isinstance(error, oauth.AuthorizationRequiredError) and error.error_code == "invalid_grant":
        text = "its sign-in has ended or was revoked: invalid_grant"
    if error.reason in ("network_error", "store_failed") and error.__cause__:
        text += f": {network.describe(error.__cause__)}"
    if error.description:
        text += f" ({' '.join(redactor.redact(error.description).split())[:200]})"
    return text + _ADVICE.get(error.reason, "")


async def _fetch_metadata(url: str, http: HttpClients) -> oauth.AuthorizationServerMetadata:
    body = await _fetch(url, http)
    with suppress(ValueError):
        server = oauth.AuthorizationServerMetadata.model_validate_json(body.decode("utf-8-sig"))
        endpoints = server.authorization_endpoint, server.registration_endpoint, server.revocation_endpoint
        if all(map(is_safe_url, filter(None, (server.issuer, server.token_endpoint, *endpoints)))):
            return server
    place = network.without_secrets(url)
    raise oauth.OAuthError(f"{place} holds no authorization server's metadata with https endpoints")


async def _fetch_resource_metadata(ctx: oauth.StepContext, http: HttpClients) -> _ResourceMetadata:
    """Empty if the server publishes none, which is a common reason to configure a metadata URL."""
    parts = urlsplit(ctx.server_url)
    origin = f"{parts.scheme}://{parts.netloc}/"
    root = f"{origin}.well-known/oauth-protected-resource"
    named = (ctx.challenge and ctx.challenge.resource_metadata_url) or ""
    for url in dict.fromkeys((named, root + parts.path.rstrip("/"), root)):
        if url.startswith(origin):
            with suppress(oauth.OAuthError, ValueError):
                return msgspec.json.decode(await _fetch(url, http), type=_ResourceMetadata)
    return _ResourceMetadata()


async def _fetch(url: str, http: HttpClients) -> bytes:
    place, body = network.without_secrets(url), b""
    try:
        with trio.fail_after(_FETCH_S) as scope:
            async with http() as client, client.stream("GET", url, timeout=None) as response:
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > _METADATA_BYTES_MAX:
                        scope.cancel()
    except trio.TooSlowError:
        raise oauth.OAuthUnavailableError(f"{place} is too slow or too long") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        raise oauth.OAuthUnavailableError(f"cannot fetch {place}: {network.describe(error)}") from None
    if response.status_code != 200:
        is_outage = response.is_server_error or response.status_code in (408, 429)
        kind = oauth.OAuthUnavailableError if is_outage else oauth.OAuthError
        raise kind(f"{place} answered with HTTP {response.status_code}")
    return body
