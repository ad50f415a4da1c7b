"""An HTTP proxy that fails some S3 requests, or all for a while, as a real network does."""

import http.client
import random
import re
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

FAULTS = ("slow_down", "internal_error", "dropped_before", "dropped_after", "cut_short")
_ERRORS = {
    "conflict": (409, "ConditionalRequestConflict"),
    "too_many_requests": (429, "TooManyRequests"),
    "internal_error": (500, "InternalError"),
    "bad_gateway": (502, "BadGateway"),
    "slow_down": (503, "SlowDown"),
    "gateway_timeout": (504, "GatewayTimeout"),
}
OUTAGES = ("refused", "silent", "dropped_before", *_ERRORS)
_HOP_BY_HOP = {"connection", "expect", "keep-alive", "transfer-encoding"}


class FlakyProxy(ThreadingHTTPServer):
    """`requests` counts all requests and `faults` the failed ones, by kind.

    `failure_rate` and `kinds` may be changed while it runs. The seed fixes the sequence of
    faults; which request meets which depends on the order in which they arrive.

    `plan` is a list of outages to come, each as (pattern, kind, seconds). The first begins with
    the next request whose method, path and body match its pattern.
    """

    request_queue_size = 1024  # s3fs opens many connections at once
    daemon_threads = False  # so that closing waits for the handlers

    def __init__(self, upstream, failure_rate, seed, kinds):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.upstream = urlsplit(upstream).netloc
        self.failure_rate = failure_rate
        self.kinds = kinds
        self.requests = 0
        self.faults = Counter()
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._clients = set()
        self.plan = []
        self.outage = None
        self._timer = None
        self._closing = threading.Event()

    def start(self):
        self._serving = threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True)
        self._serving.start()

    def stop(self):
        self._closing.set()
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self.shutdown()
        self._serving.join()

    def next_fault(self, request):
        with self._lock:
            self.requests += 1
            if self.plan and not self.outage and re.search(self.plan[0][0], request):
                self._begin_outage(*self.plan.pop(0)[1:])
            if not self.outage and self._random.random() >= self.failure_rate:
                return None
            fault = self.outage or self._random.choice(self.kinds)
            self.faults[fault] += 1
            return fault

    def _begin_outage(self, kind, seconds):
        self.outage = kind
        if kind == "refused":
            self.shutdown()
            self.socket.close()
            self.socket = socket.socket()
            self.server_bind()  # keeps the port, without listening
            self._drop_clients()
        self._timer = threading.Timer(seconds, self.end_outage)
        self._timer.start()

    def end_outage(self):
        with self._lock:
            self._timer.cancel()
            if self.outage == "refused" and not self._closing.is_set():
                self.server_activate()
                self.start()
            self.outage = None

    def stay_silent(self):
        while self.outage == "silent" and not self._closing.wait(0.1):
            pass

    def process_request(self, request, client_address):
        self._clients.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self._clients.discard(request)
        super().close_request(request)

    def _drop_clients(self):
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def server_close(self):
        self._drop_clients()  # idle keep-alive connections hold their handlers
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keep-alive; also answers `Expect: 100-continue`
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
        # Clients are killed on purpose, at any point of a request.
        with suppress(OSError, http.client.HTTPException):
            super().handle()
        self.upstream.close()

    def relay(self):
        if "Transfer-Encoding" in self.headers:
            self.send_error(411)  # as S3 does
            return
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            self.close_connection = True
            return

        fault = self.server.next_fault(f"{self.command} {self.path} {body[:20_000]!r}")
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            xml = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()
            self.answer(status, [("Content-Type", "application/xml")], xml)
        elif fault is None:
            self.answer(*self.forward(body))
        else:
            self.close_connection = True
            self.server.stay_silent()
            if fault in ("dropped_after", "cut_short"):
                status, headers, content = self.forward(body)
                # With no body to cut, the whole answer is lost.
                if fault == "cut_short" and content:
                    self.answer(status, headers, content, keep=len(content) // 2)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def forward(self, body):
        # The client's Host header goes through unchanged: the signature covers it.
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in _end_to_end(self.headers.items()):
            self.upstream.putheader(name, value)
        self.upstream.endheaders(body or None)
        response = self.upstream.getresponse()
        return response.status, _end_to_end(response.getheaders()), response.read()

    def answer(self, status, headers, content, keep=None):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[:keep])

    def log_message(self, *_):
        pass


def _end_to_end(headers):
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]


@contextmanager
def flaky_proxy(endpoint, failure_rate, seed, kinds=FAULTS):
    """Relay to the plain-HTTP `endpoint` from a free loopback port, failing some requests."""
    with FlakyProxy(endpoint, failure_rate, seed, kinds) as proxy:
        proxy.start()
        try:
            yield proxy
        finally:
            proxy.stop()


def outages_of_a_run(kind, long_seconds, short_seconds):
    """Return a `plan` for a run from a prefix that ends in "pictures" to one called "store"."""
    return [
        (r"^GET .*prefix=[^&]*pictures", kind, short_seconds),
        (r"^GET \S*/0020\.jpg", kind, long_seconds),
        (r"^PUT \S*/ranking/\w+/\w+-\d+", kind, short_seconds),
        (r'^PUT \S*/store/zarr\.json .*"state": "complete", "images"', kind, short_seconds),
    ]
