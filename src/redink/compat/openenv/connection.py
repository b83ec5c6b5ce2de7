"""The client's side of OpenEnv's protocol.

OpenEnv's own client takes seconds to import, and after a drop it connects again without a word, which would
carry an episode on in a session that never saw its start.
"""

import contextlib
import json
import logging
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from redink.compat.openenv.wire import (
    HOW_TO_INSTALL,
    MAX_FRAME_BYTES,
    MAX_MESSAGE_BYTES,
    TOKEN_VARIABLE,
    is_loopback,
    read_object,
    read_token,
)
from redink.errors import InputError, RedinkError

try:
    from websockets.exceptions import ConnectionClosed, WebSocketException
    from websockets.sync.client import connect
except ImportError:
    raise InputError(f"env.url needs the package websockets. {HOW_TO_INSTALL}") from None

_SECONDS_TO_CONNECT = 30
_SECONDS_TO_CLOSE = 5
# At DEBUG websockets logs headers. What else it would log, we raise.
_SILENT = logging.Logger("redink.openenv", logging.CRITICAL + 1)


class RemoteError(RedinkError):
    """The server was lost, broke the protocol or, if there is a `code`, answered with an error."""

    def __init__(self, message: str, code: str = "", details: Any = None) -> None:
        super().__init__(message)
        self.code, self.details = code, details


class Address:
    """Where a server is, and the token that it gets."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            is_sound = parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:  # neither message repeats the URL, which may hold a secret
            raise InputError("env.url must look like http://127.0.0.1:8000 or https://HOST.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                f"env.url is stored with the run, so it may hold no password or query. Set {TOKEN_VARIABLE}."
            )
        secure = "s" if parts.scheme in ("https", "wss") else ""
        place = parts.netloc + parts.path.rstrip("/").removesuffix("/ws")
        self.http, self.socket = f"http{secure}://{place}", f"ws{secure}://{place}/ws"
        self.is_local = is_loopback(parts.hostname)  # and so past any proxy
        self._token = read_token()
        self.exposes_token = bool(self._token) and not (secure or self.is_local)

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def without_token(self, text: str) -> str:
        return text.replace(self._token, f"${TOKEN_VARIABLE}") if self._token else text

    def get(self, path: str) -> dict[str, Any]:
        request = Request(self.http + path)
        for name, value in self.headers().items():
            request.add_unredirected_header(name, value)
        opener = build_opener(ProxyHandler({} if self.is_local else None))
        try:
            with opener.open(request, timeout=_SECONDS_TO_CONNECT) as reply:
                return read_object(reply.read(MAX_MESSAGE_BYTES))
        except HTTPError as error:
            error.close()
            raise RemoteError(f"{path} answers with status {error.code}", str(error.code)) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise RemoteError(self.without_token(f"{path} cannot be read: {reason}")) from None


class Connection:
    """One session, for one thread at a time."""

    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self._is_lost = False
        self._opened = contextlib.ExitStack()
        try:
            self._socket = self._opened.enter_context(
                connect(
                    address.socket,
                    additional_headers=address.headers(),
                    proxy=None if address.is_local else True,
                    open_timeout=_SECONDS_TO_CONNECT,
                    close_timeout=_SECONDS_TO_CLOSE,
                    ping_timeout=None,  # a long step may hold up the server's answers to pings
                    max_size=MAX_FRAME_BYTES,
                    logger=_SILENT,
                )
            )
        except (OSError, EOFError, WebSocketException) as error:
            raise RemoteError(address.without_token(f"no session could be opened: {error}")) from None

    def ask(self, kind: str, data: Mapping[str, Any] | None = None) -> dict[str, Any]:
        request = json.dumps({"type": kind} if data is None else {"type": kind, "data": data})
        if self._is_lost:
            raise RemoteError("the connection was lost")
        self._is_lost = True  # until the reply is in: a late one would be taken for the next one's
        try:
            with contextlib.suppress(ConnectionClosed):  # the server may have said why it closed
                self._socket.send(request)
            reply = json.loads(self._socket.recv(self._timeout))
            kind, found = reply["type"], dict(reply["data"])
        except TimeoutError:
            raise RemoteError(f"no answer came in {self._timeout:g} s (env.options.timeout)") from None
        except (OSError, WebSocketException) as error:
            raise RemoteError(self._address.without_token(f"the connection was lost: {error}")) from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise RemoteError("the server's answer is not OpenEnv's") from None
        self._is_lost = False
        if kind == "error":
            message = self._address.without_token(f"the server says: {found.get('message')}")
            raise RemoteError(message[:2000], str(found.get("code")), found.get("errors"))
        return found

    def close(self) -> None:
        with self._opened, contextlib.suppress(OSError, WebSocketException):
            if not self._is_lost:
                # The server frees the session before it closes, so after this there is room for the next.
                self._is_lost = True
                self._socket.send('{"type": "close"}')
                self._socket.recv(_SECONDS_TO_CLOSE)
