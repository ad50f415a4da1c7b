"""Background programs on loopback that end with the test."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager


def free_ports(count):
    """Return distinct loopback ports on which nothing listens now."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def background(command, log, *, grace=10, **options):
    """Run `command` with its output in the file `log`, and end it on the way out."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            **options,
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(grace)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_for(condition, what, *, process=None, log=None, timeout=120):
    """Return the first true value of `condition()`. Give up at once if `process` ends."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        ended = process is not None and process.poll() is not None
        if ended or time.monotonic() > deadline:
            tail = log.read_text(errors="replace")[-3000:] if log else ""
            raise RuntimeError(f"Gave up waiting for {what}.\n{tail}")
        time.sleep(0.1)
    return value
