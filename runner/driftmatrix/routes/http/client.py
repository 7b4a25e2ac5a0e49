"""JSON over HTTP with a deadline, bounded retries and bounded replies."""

import ipaddress
import json
import logging
import queue
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import httpx

from driftmatrix.errors import RouteError
from driftmatrix.routes.http.key import authorization, redact

CONNECT_SECONDS = 5.0
FIRST_PAUSE = 0.25  # Seconds; doubles with each retry, so three retries give up on a dead server in under 2 s.
LONGEST_PAUSE = 10.0  # Seconds; also caps Retry-After.
LARGEST_REPLY = 128 << 20  # Bytes. llama.cpp, the wordiest, takes about 2 kB a token with 20 logprobs.
LONGEST_QUOTE = 400  # Characters of a server's own error text.
BUSY = (429, 503)

Body = Mapping[str, object]


@dataclass(frozen=True)
class Endpoint:
    """The `server.*` keys. `timeout` is in seconds for one whole request: all its calls, retries and pauses."""

    url: str
    model: str | None = None
    api_key_env: str | None = None
    timeout: float = 300
    retries: int = 3
    logprobs: int = 20


@dataclass
class Budget:
    """What one request may still spend, and has spent, over all its calls. `deadline` is on `time.monotonic`."""

    deadline: float
    retries: int = 0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())


_LISTS = ("/lora-adapters",)
"""The paths whose reply is a JSON list. Any other must be an object."""


class Unusable(RouteError):
    """The server was reached, but answered with an error status or with something other than JSON."""


class Refused(Unusable):
    """The server refused the API key, or wants one."""


class Dropped(RouteError):
    """The server took the connection and closed it without an answer, as mlx_lm.server does with a bad request."""


class TimedOut(RouteError):
    pass


@dataclass(frozen=True)
class _Response:
    status: int
    headers: httpx.Headers
    content: bytes


class Client:
    """Thread-safe. Uses httpx's bare transport, which follows no redirect and keeps no cookie."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        url = _parse(endpoint.url)
        self.root = str(url).rstrip("/").removesuffix("/v1")
        # No connection is kept: one that the server closes while idle would be counted as a retry.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        # Plain HTTP needs no certificates, and loading them takes longer than a short request.
        verify = True if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            self._transport = httpx.HTTPTransport(verify=verify, proxy=proxy_for(url), limits=limits)
        except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
            raise RouteError(
                f"The environment's proxy or certificate settings are unusable ({type(error).__name__}). "
                f"Check HTTP_PROXY, HTTPS_PROXY and SSL_CERT_FILE, or add {url.host} to NO_PROXY."
            ) from None
        if endpoint.api_key_env:  # At DEBUG, httpcore logs reply headers, where a server may echo the key.
            logging.getLogger("httpcore").setLevel(logging.INFO)

    def budget(self) -> Budget:
        return Budget(time.monotonic() + self.endpoint.timeout)

    def get(self, path: str, budget: Budget) -> object:
        return self._call(path, None, budget)

    def post(self, path: str, body: Callable[[], Body], budget: Budget) -> object:
        """`body` is called for each attempt, so that a retry can carry a new cache salt."""
        return self._call(path, body, budget)

    def close(self) -> None:
        self._transport.close()

    def timed_out(self) -> RouteError:
        return TimedOut(
            f"{self.root} did not finish within server.timeout={self.endpoint.timeout:g} s. "
            "Raise server.timeout, or look in the server's log for a stall."
        )

    def _call(self, path: str, body: Callable[[], Body] | None, budget: Budget) -> object:
        url = self.root + path
        attempt = 0
        while True:
            answer = self._attempt(url, body() if body else None, budget)
            if isinstance(answer, _Response) and answer.status not in BUSY:
                return self._decode(url, answer)
            pause = _pause(answer, attempt)
            if attempt >= self.endpoint.retries or pause >= budget.seconds_left:
                raise self._gave_up(url, answer, attempt)
            time.sleep(pause)
            attempt += 1
            budget.retries += 1

    def _attempt(self, url: str, body: Body | None, budget: Budget) -> _Response | Exception:
        """The answer, or a connection error worth retrying.

        httpx limits each read, not their sum, so the exchange runs in a thread that is abandoned at the deadline.
        """
        if (seconds := budget.seconds_left) <= 0:
            raise self.timed_out()
        request = httpx.Request(
            "GET" if body is None else "POST",
            url,
            json=body,
            headers={"Accept-Encoding": "identity", "User-Agent": "driftmatrix"}
            | authorization(self.endpoint.api_key_env),
            extensions={"timeout": httpx.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS)).as_dict()},
        )
        outcome: queue.SimpleQueue[_Response | Exception] = queue.SimpleQueue()
        threading.Thread(target=lambda: outcome.put(self._exchange(request, budget)), daemon=True).start()
        try:
            answer = outcome.get(timeout=seconds)
        except queue.Empty:
            raise self.timed_out() from None
        if isinstance(answer, _Response | httpx.NetworkError | httpx.RemoteProtocolError):
            return answer
        if isinstance(answer, RouteError):
            raise answer
        if isinstance(answer, httpx.TimeoutException) and not isinstance(answer, httpx.ConnectTimeout):
            raise self.timed_out()
        raise self._gave_up(url, answer, 0)

    def _exchange(self, request: httpx.Request, budget: Budget) -> _Response | Exception:
        try:
            response = self._transport.handle_request(request)
            try:
                content = bytearray()
                for chunk in response.iter_raw():
                    content += chunk
                    if len(content) > LARGEST_REPLY:
                        return RouteError(
                            f"{request.url} sent more than {LARGEST_REPLY >> 20} MiB. Lower server.logprobs or output."
                        )
                    if budget.seconds_left <= 0:
                        return self.timed_out()
                return _Response(response.status_code, response.headers, bytes(content))
            finally:
                response.close()
        except Exception as error:  # Handed to the calling thread.
            return error

    def _decode(self, url: str, answer: _Response) -> object:
        if answer.status != 200:
            said = self._said(answer)
            kind = Refused if answer.status in (401, 403) else Unusable
            raise kind(f"{url} answered {answer.status}: {said}. {self._mend(answer.status, said)}")
        try:
            reply = json.loads(answer.content.decode(errors="replace"))
        except (ValueError, RecursionError):
            reply = None
        if isinstance(reply, list) and url.endswith(_LISTS):
            return reply
        if not isinstance(reply, dict):
            raise Unusable(f"{url} did not answer with a JSON object: {self._said(answer)}. {self._mend(404, '')}")
        if reply.get("error"):  # Some proxies pass an error on under status 200.
            raise Unusable(f"{url} reported an error: {self._said(answer)}. {self._mend(500, '')}")
        return reply

    def _gave_up(self, url: str, answer: _Response | Exception, retries: int) -> RouteError:
        after = f" after {retries} {'retry' if retries == 1 else 'retries'}" if retries else ""
        if isinstance(answer, _Response):
            return RouteError(
                f"{url} answered {answer.status}{after}: {self._said(answer)}. "
                "Wait until the server is ready, lower concurrency, or raise server.retries."
            )
        cause = self._quote(f"{type(answer).__name__}: {answer}")
        kind = Dropped if isinstance(answer, httpx.RemoteProtocolError | httpx.ReadError) else RouteError
        return kind(f"Cannot reach {url}{after} ({cause}). Check that the server is running at server.url.")

    def _said(self, answer: _Response) -> str:
        """The server's own words, from wherever its dialect keeps them."""
        if 300 <= answer.status < 400:
            return self._quote(f"a redirect to {answer.headers.get('location', 'nowhere')}")
        text = answer.content.decode(errors="replace")
        try:
            said = json.loads(text)
        except (ValueError, RecursionError):
            return self._quote(text)
        for name in ("error", "detail", "message"):
            if isinstance(said, dict) and said.get(name):
                said = said[name]
        return self._quote(said if isinstance(said, str) else json.dumps(said))

    def _quote(self, text: str) -> str:
        text = redact(text, self.endpoint.api_key_env)
        line = " ".join("".join(c if c.isprintable() else " " for c in text[:LONGEST_QUOTE]).split())
        return line.rstrip(".") or "(no text)"

    def _mend(self, status: int, said: str) -> str:
        if status in (401, 403):
            if self.endpoint.api_key_env:
                return f"Check the key in {self.endpoint.api_key_env}."
            return "Set server.api_key_env to the name of an environment variable that holds the key."
        if 300 <= status < 400:
            return "Redirects are not followed: set server.url to the final address."
        if status in (404, 405):
            return "Check server.url and server.model, and that `server` names this server's dialect."
        if status >= 500:
            return "Look in the server's log."
        if "logprob" in said.lower():
            return "Lower server.logprobs; 0 asks for none."
        return "Check that input + output fits the server's context, and that it serves this model in this dialect."


def proxy_for(url: httpx.URL) -> str | None:
    """The environment's proxy for this address. A proxy's loopback is not ours, so loopback gets none."""
    try:
        address = ipaddress.ip_address(url.host)
        local = address.is_loopback or address.is_unspecified
    except ValueError:
        local = url.host == "localhost" or url.host.endswith(".localhost")
    if local or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _parse(text: str) -> httpx.URL:
    """No message repeats the URL: it may hold a password."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise RouteError("server.url is not an HTTP address. Write it like http://127.0.0.1:8000.")
    if url.userinfo or url.query or url.fragment:
        raise RouteError("server.url holds credentials or a query. Remove them, and pass a key by server.api_key_env.")
    return url


def _pause(answer: _Response | Exception, attempt: int) -> float:
    asked = answer.headers.get("retry-after", "") if isinstance(answer, _Response) else ""
    seconds = float(asked) if asked.isdecimal() else FIRST_PAUSE * (1 << min(attempt, 8))
    return min(seconds, LONGEST_PAUSE)
