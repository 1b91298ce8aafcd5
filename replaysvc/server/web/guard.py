"""Who may look: the token, the Host header, and what a browser may do with a reply."""

import base64
import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replaysvc.server.access import Access, is_loopback

_REPLY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


class Guard:
    """Wraps the whole application, so that it covers every path, present and future.

    Browsers give the token by Basic authentication. They keep that for one origin, whereas a
    cookie would also go to every other port of the host, which may be another user's.
    """

    def __init__(self, app: ASGIApp, access: Access, *, on_loopback: bool) -> None:
        self._app = app
        self._access = access
        # With no token, a foreign site could point its own name at 127.0.0.1 and read the replies.
        self._only_local_names = on_loopback and not access.token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_REPLY_HEADERS]
            await send(message)

        await (self._refusal(Headers(scope=scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers) -> Response | None:
        if self._only_local_names and not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
            return PlainTextResponse(
                "This server has no token, so it answers only as localhost or a loopback address. "
                "Use one of those, or start it with --token-file.\n",
                403,
            )
        if not self._access.accepts(_token_in(headers.get("authorization", ""))):
            return PlainTextResponse(
                "The token is missing or wrong. In a browser, reload and give it as the password, with any "
                "user name. Elsewhere, send `Authorization: Bearer TOKEN`.\n",
                401,
                {"WWW-Authenticate": 'Basic realm="replaysvc: the password is the token"'},
            )
        return None


def _token_in(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return credentials if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(credentials, validate=True).decode().partition(":")[2]
    except ValueError:
        return ""
