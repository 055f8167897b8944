"""Headers that a `headersHelper` command prints."""

import re
import subprocess
from collections.abc import Mapping

import msgspec
import trio

from mcpledger.actors import processes
from mcpledger.actors.auth.failures import AuthFailure
from mcpledger.actors.endpoint import HeadersHelper
from mcpledger.actors.transports.base import Credentials, Unusable
from mcpledger.events.effects import Authorize
from mcpledger.events.inputs import Authorized
from mcpledger.events.redaction import Redactor

HELPER_S = 10.0
_OUTPUT_BYTES_MAX = 64 * 1024
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class HelperCredentials(Credentials):
    def __init__(self, helper: HeadersHelper, redactor: Redactor) -> None:
        self._helper, self._redactor = helper, redactor
        self._headers: dict[str, str] = {}

    async def prepare(self) -> int | None:
        try:
            self._headers = await self._run()
        except AuthFailure as failure:
            raise Unusable(str(failure), permanent=failure.outcome == "refused") from None
        return None

    def headers(self) -> Mapping[str, str]:
        return self._headers

    async def renew(self, request: Authorize, challenge: str) -> Authorized:
        try:
            self._headers = await self._run()
        except AuthFailure as failure:
            return Authorized(request.round, failure.outcome, str(failure))
        return Authorized(request.round, "renewed", "its headersHelper ran again")

    async def _run(self) -> dict[str, str]:
        status, printed, complaints = await _capture(self._helper)
        try:
            headers = msgspec.json.decode(printed.decode("utf-8-sig"), type=dict[str, str])
        except (msgspec.DecodeError, UnicodeError):
            headers = None
        # Even output that cannot be used may be a secret, and turn up again on stderr.
        self._redactor.learn([printed.decode(errors="replace").strip()] if headers is None else ())
        self._redactor.learn(value.strip() for value in (headers or {}).values())
        if status:
            said = self._redactor.redact(complaints.decode(errors="replace")).strip().rpartition("\n")[2]
            cause = f"its headersHelper failed: {processes.describe_exit(status)}"
            raise AuthFailure(f"{cause}; stderr: {said[:300]}" if said else cause, "unreachable")
        if headers is None:
            raise AuthFailure("its headersHelper must print one JSON object of strings, in UTF-8", "refused")
        if not all(_NAME.fullmatch(name) and not _CONTROL.search(v.strip()) for name, v in headers.items()):
            raise AuthFailure("its headersHelper printed a header that HTTP forbids", "refused")
        return headers


async def _capture(helper: HeadersHelper) -> tuple[int, bytes, bytes]:
    try:
        process = await trio.lowlevel.open_process(
            helper.command,
            shell=True,
            cwd=helper.cwd,
            env=helper.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **processes.own_group(),
        )
    except (OSError, ValueError) as error:
        raise AuthFailure(f"its headersHelper cannot start: {type(error).__name__}", "refused") from None
    assert process.stdout is not None and process.stderr is not None
    printed, complaints = bytearray(), bytearray()

    async def read(stream: trio.abc.ReceiveStream, into: bytearray) -> None:
        async for chunk in stream:
            into += chunk if len(into) <= _OUTPUT_BYTES_MAX else b""
            if len(printed) > _OUTPUT_BYTES_MAX:
                nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.relative_deadline = HELPER_S
            nursery.start_soon(read, process.stdout, printed)
            nursery.start_soon(read, process.stderr, complaints)
            await process.wait()
            # An agent that it left running may hold the pipes open for good.
            nursery.cancel_scope.relative_deadline = 0.5
        status = process.returncode
    finally:
        with trio.CancelScope(shield=True):
            if process.returncode is None:
                processes.Tree(process.pid).stop(force=True)
                await process.wait()
            await process.stdout.aclose()
            await process.stderr.aclose()
    if len(printed) > _OUTPUT_BYTES_MAX:
        raise AuthFailure(f"its headersHelper printed more than {_OUTPUT_BYTES_MAX} bytes", "refused")
    if status is None:
        raise AuthFailure(f"its headersHelper did not end within {HELPER_S:g} s", "refused")
    return status, bytes(printed), bytes(complaints)
