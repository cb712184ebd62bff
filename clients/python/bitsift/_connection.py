"""What the two clients share: the channel, keys, deadlines, retries and errors."""

import random
import re
import secrets
import time
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

DEFAULT_ADDRESS = "127.0.0.1:50051"
_ID_HEADER = "x-request-id"


class Error(Exception):
    """A call that failed. `code` is gRPC's name for why, such as `INVALID_ARGUMENT`.

    `request_id` finds the call in the server's log, if it got that far.
    """

    def __init__(self, code: str, message: str, request_id: str = "") -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.request_id = request_id

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no `ca`, the public authorities are trusted."""

    ca: str | PathLike[str] | None = None
    certificate: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None


class Attempts:
    """One call's id, deadline and retries."""

    def __init__(self, api_key: str, timeout: float | None, retries: int, request_id: str) -> None:
        # The server would replace any other, and the caller would search its log in vain.
        if not re.fullmatch(r"[A-Za-z0-9_.:/-]{0,128}", request_id):
            raise ValueError("request_id takes at most 128 letters, digits and -_.:/")
        # Made here, because a call that times out never hears the server's.
        self.request_id = request_id or secrets.token_hex(8)
        self._metadata = [(_ID_HEADER, self.request_id)]
        if api_key:
            self._metadata.append(("authorization", f"Bearer {api_key}"))
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._pause = 0.25
        self._retries = retries

    def options(self) -> dict[str, Any]:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        return {"timeout": left, "metadata": tuple(self._metadata)}

    def hear(self, trailers: Any) -> None:
        """Takes the id that the server logged, since a proxy may have sent it another."""
        for name, value in trailers or ():
            if name == _ID_HEADER:
                self.request_id = value

    def begin(self) -> None:
        """The caller has part of a reply, which another attempt would repeat."""
        self._retries = 0

    def pause_after(self, failure: Any) -> float:
        """Seconds to wait before the next attempt. Raises the failure if there is to be none."""
        code = failure.code().name
        self._retries -= 1
        self._pause = min(2 * self._pause, 8)
        # At random, so that clients that were refused together do not come back together.
        pause = self._pause * random.uniform(0.5, 1)
        late = self._deadline is not None and time.monotonic() + pause >= self._deadline
        if code not in ("UNAVAILABLE", "RESOURCE_EXHAUSTED") or self._retries < 0 or late:
            self.hear(failure.trailing_metadata())
            raise Error(code, failure.details(), self.request_id) from None
        return pause


class Connection:
    _grpc: Any

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str = "",
        tls: Tls | None = None,
        timeout: float | None = None,
        retries: int = 2,
    ) -> None:
        """`timeout` is in seconds, for a whole call with its retries, unless the call has its own.

        A call that fails with UNAVAILABLE or RESOURCE_EXHAUSTED is tried again up to `retries`
        times, but never once its reply has begun.
        """
        if "://" in address and not address.startswith(("dns:", "unix:", "xds:")):
            raise ValueError(f"expected HOST:PORT of the gRPC port, got {address}")
        self._api_key = api_key.strip()
        self._timeout = timeout
        self._retries = retries
        is_local = address.startswith(("127.", "localhost:", "[::1]:"))
        options = [
            ("grpc.max_receive_message_length", -1),
            # gRPC would wait a second to connect again, and a retry until then would fail unheard.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.enable_http_proxy", int(not is_local)),
        ]
        if tls is None:
            self._channel = self._grpc.insecure_channel(address, options)
            return
        if (tls.certificate is None) != (tls.key is None):
            raise ValueError("expected both a client certificate and its key, got only one")
        pems = [path and Path(path).read_bytes() for path in (tls.ca, tls.key, tls.certificate)]
        credentials = grpc.ssl_channel_credentials(*pems)
        self._channel = self._grpc.secure_channel(address, credentials, options)

    def _attempts(self, timeout: float | None, request_id: str) -> Attempts:
        seconds = self._timeout if timeout is None else timeout
        return Attempts(self._api_key, seconds, self._retries, request_id)
