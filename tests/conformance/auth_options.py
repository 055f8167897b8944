"""What each `auth/` scenario hands its client, as a server's entry and options of `open_host`."""

import httpx

_METADATA_DOCUMENT = "https://conformance-test.local/client-metadata.json"  # Only named, never fetched.
_ENTRY_KEYS = {
    "client_id": "clientId",
    "client_secret": "clientSecret",
    "issuer": "issuer",
    "private_key_pem": "privateKey",
    "signing_algorithm": "signingAlgorithm",
    "valid_jwt": "assertion",
    "idp_id_token": "assertion",
    "idp_issuer": "idpIssuer",
    "idp_client_id": "idpClientId",
}
_GRANTS = {
    "auth/client-credentials-basic": "client_credentials",
    "auth/client-credentials-jwt": "client_credentials",
    "auth/wif-jwt-bearer": "jwt_bearer",
    "auth/enterprise-managed-authorization": "token_exchange",
}


def auth_options(scenario, context):
    oauth = {key: context[name] for name, key in _ENTRY_KEYS.items() if name in context}
    oauth |= {"grant": _GRANTS.get(scenario), "clientMetadataUrl": _METADATA_DOCUMENT}
    return {"oauth": oauth}, {"sign_in": _consent}


async def _consent(request):
    """The suite's authorization servers consent at once, and redirect to the host's loopback port."""
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(request.url)
