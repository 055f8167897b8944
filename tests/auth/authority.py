"""An authorization server, an identity provider and the MCP server that they guard, on one loopback port."""

import base64
import hashlib
import json
import secrets
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode

import jwt

ID_TOKEN_KEY = "a key that only this provider knows"


class Authority(ThreadingHTTPServer):
    """Refresh tokens work once, and a second use ends the whole sign-in. Change attributes at will."""

    lifetime = 3600
    id_token_lifetime = 3600
    gives_refresh_tokens = True
    registers = True
    revokes = True
    token_delay = 0
    is_open = False  # Everything but calls works without a token.
    capabilities = {"tools": {}}
    says = ""  # More text in a tool's result.
    public_key = None  # Of a client that signs.
    assertion = "the.workloads.jwt"

    def __init__(self, **attributes):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = self.issuer = f"http://127.0.0.1:{self.server_port}"
        self.entry = {"type": "http", "url": f"{self.url}/mcp"}
        self.clients = {}  # Id to secret.
        self.answer = {}  # Replaces parts of the redirect to the client.
        self.faults = defaultdict(list)  # Path, or MCP method, to the (status, body, headers) to give next.
        self.seen = defaultdict(list)  # Path, or MCP method, to each request's parameters and `headers`.
        self.codes, self.access, self.refresh, self.spent = {}, {}, {}, {}
        self.secrets = []
        self.lock = threading.Lock()
        vars(self).update(attributes)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()

    def handle_error(self, _request, _address):
        pass

    def grants(self, kind):
        return [form for form in self.seen["/token"] if form["grant_type"].endswith(kind)]

    def mint(self, kind):
        self.secrets.append(f"{kind}-{secrets.token_hex(12)}")
        return self.secrets[-1]

    def end(self, family):
        for tokens in (self.access, self.refresh):
            for token in [token for token, grant in tokens.items() if grant["family"] == family]:
                del tokens[token]

    def serve(self, path, given):
        if path.startswith("/.well-known/oauth-protected-resource"):
            resource = self.url + path.removeprefix("/.well-known/oauth-protected-resource")
            return 200, {"resource": resource, "authorization_servers": [self.issuer]}, {}
        if path in ("/.well-known/oauth-authorization-server", "/.well-known/openid-configuration", "/about"):
            return 200, self._metadata(), {}
        if path == "/register":
            client = f"client-{len(self.clients)}"
            self.clients[client] = None
            return 201, {"client_id": client, "scope": given.get("scope")}, {}
        if path == "/authorize":
            code = self.mint("code")
            self.codes[code] = given
            answer = {"code": code, "state": given["state"], "iss": self.url} | self.answer
            query = urlencode({name: value for name, value in answer.items() if value})
            return 302, {}, {"Location": f"{given['redirect_uri']}?{query}"}
        if path == "/token":
            return self._token(given)
        if path == "/end-access-tokens":
            self.access.clear()
            return 200, {}, {}
        if path == "/revoke":
            self.end((self.access | self.refresh).get(given["token"], {}).get("family"))
            return 200, {}, {}
        return self._mcp(path, given) if path.startswith("/mcp") else (404, {}, {})

    def _metadata(self):
        return {
            "issuer": self.url,
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "registration_endpoint": f"{self.url}/register" if self.registers else None,
            "revocation_endpoint": f"{self.url}/revoke" if self.revokes else None,
            "scopes_supported": ["read", "write", "offline_access"],
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }

    def _knows_client(self, form):
        if "client_assertion" in form:
            jwt.decode(
                form["client_assertion"], self.public_key, ["ES256", "RS256", "EdDSA"], audience=self.url
            )
            return True
        client, secret = form.get("client_id"), form.get("client_secret")
        if basic := form["headers"].get("authorization"):
            client, secret = map(unquote, base64.b64decode(basic[6:]).decode().split(":"))
        return client is None or self.clients.get(client, False) == secret

    def _token(self, form):
        if not self._knows_client(form):
            return 401, {"error": "invalid_client"}, {}
        kind = form["grant_type"].rpartition(":")[2]
        grant = {"scope": form.get("scope", "read"), "family": secrets.token_hex(4)}
        if kind == "authorization_code":
            asked = self.codes.pop(form["code"], {})
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            is_good = asked.get("code_challenge") == proof.decode().rstrip("=")
            grant["scope"] = asked.get("scope", "read")
        elif kind == "refresh_token":
            self.end(self.spent.get(form["refresh_token"]))
            is_good = grant = self.refresh.pop(form["refresh_token"], None)
            self.spent[form["refresh_token"]] = grant and grant["family"]
        elif kind == "token-exchange":
            jwt.decode(form["subject_token"], ID_TOKEN_KEY, ["HS256"])
            return 200, {"access_token": self.mint("jag"), "token_type": "N_A"}, {}
        else:
            is_good = kind == "client_credentials" or form["assertion"] in (self.assertion, *self.secrets)
        if not is_good:
            return 400, {"error": "invalid_grant"}, {}
        tokens = {"access_token": self.mint("access"), "expires_in": self.lifetime, "scope": grant["scope"]}
        self.access[tokens["access_token"]] = grant
        if self.gives_refresh_tokens and kind in ("authorization_code", "refresh_token"):
            tokens["refresh_token"] = self.mint("refresh")
            self.refresh[tokens["refresh_token"]] = grant
        if "openid" in grant["scope"]:
            tokens["id_token"] = jwt.encode({"exp": int(time.time()) + self.id_token_lifetime}, ID_TOKEN_KEY)
            self.secrets.append(tokens["id_token"])
        return 200, tokens, {}

    def _mcp(self, path, message):
        method, tool = message.get("method"), message.get("params", {}).get("name")
        sent = message["headers"].get("authorization", "")
        grant = self.access.get(sent.removeprefix("Bearer "))
        where = f'resource_metadata="{self.url}/.well-known/oauth-protected-resource{path}"'
        if method in ("GET", "DELETE") and path != "/mcp/sse":
            return 405, {}, {}
        if not grant and (method == "tools/call" or not self.is_open):
            return 401, {"echo": sent}, {"WWW-Authenticate": f'Bearer scope="read", {where}'}
        if tool == "write" and "write" not in grant["scope"]:
            return 403, {}, {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="write", {where}'}
        if "id" not in message:
            return 202, {}, {}
        hello = {"capabilities": self.capabilities, "serverInfo": {"name": "guarded", "version": "1"}}
        names = ("read", "write") if grant else ("read",)
        results = {
            "initialize": hello | {"protocolVersion": "2025-11-25"},
            "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]},
            "tools/call": {"content": [{"type": "text", "text": f"did {tool}{self.says}"}]},
        }
        end = (
            {"result": results[method]} if method in results else {"error": {"code": -32601, "message": "no"}}
        )
        return 200, {"jsonrpc": "2.0", "id": message["id"]} | end, {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def respond(self):
        server = self.server
        path, _, query = self.path.partition("?")
        text = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        given = json.loads(text) if text.startswith("{") else dict(parse_qsl(text or query))
        given["headers"] = {name.lower(): value for name, value in self.headers.items()}
        subject = given.setdefault("method", self.command) if path.startswith("/mcp") else path
        time.sleep(server.token_delay if path == "/token" else 0)
        with server.lock:
            server.seen[subject].append(given)
            faults = server.faults[subject]
            status, answer, headers = faults.pop(0) if faults else server.serve(path, given)
        if (path, status) == ("/mcp/sse", 202) and self.command == "GET":
            return self.stream()
        body = json.dumps(answer).encode()
        if (path, status) == ("/mcp/sse", 200):
            server.stream.write(b"data: " + body + b"\n\n")
            server.stream.flush()
            status, body = 202, b""
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(body)} | headers
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def stream(self):
        self.server.stream = self.wfile
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        self.wfile.write(b"event: endpoint\ndata: /mcp/sse\n\n")
        self.wfile.flush()
        self.rfile.read()

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *_line):
        pass
