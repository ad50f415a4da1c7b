"""What the ports of a test's own processes say to someone who lacks their key."""

import socket
import ssl
from contextlib import suppress
from functools import cache

import psutil
from distributed import Security


def listening(pid):
    """Return the addresses on which a process and its descendants listen."""
    process, found = psutil.Process(pid), set()
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            sockets = each.net_connections("tcp")
            found |= {tuple(one.laddr) for one in sockets if one.status == psutil.CONN_LISTEN}
    return found


@cache
def _strangers():
    """TLS clients that trust any server, so that it is the server that has to refuse."""
    certified = Security.temporary().get_connection_args("client")["ssl_context"]
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (certified, anonymous):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return certified, anonymous


def answers(address, words=b"", context=None):
    """Say whether a port sends anything but a TLS alert. Dask greets whomever it admits."""
    with socket.create_connection(address, 60) as connection:
        try:
            if context:
                with context.wrap_socket(connection) as secured:
                    return bool(secured.recv(1))
            connection.sendall(words)
            return connection.recv(1) not in (b"", b"\x15")
        except (ssl.SSLError, ConnectionError):
            return False


def admitted(address):
    """Return the kinds of stranger that a port answers."""
    if answers(address, b"GET /health HTTP/1.0\r\n\r\n"):
        return ["HTTP or plain Dask"]  # which greets before it reads
    certified, anonymous = _strangers()
    outcomes = {
        "another certificate": answers(address, context=certified),
        "no certificate": answers(address, context=anonymous),
    }
    return [kind for kind, answered in outcomes.items() if answered]
