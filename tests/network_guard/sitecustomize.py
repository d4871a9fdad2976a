"""Python loads this at start-up. It stops and logs each attempt to reach another machine."""

import os
import socket
import sys

LOCAL = {None, "", "localhost", "::1", "::", "0.0.0.0", socket.gethostname()}

# MLflow keeps quiet where it sees these, which would hide a missing switch.
for name in ("CI", "GITHUB_ACTIONS", "PYTEST_CURRENT_TEST"):
    os.environ.pop(name, None)


def guard(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in LOCAL and not host.removeprefix("::ffff:").startswith("127."):
        with open(os.environ["NETWORK_GUARD_LOG"], "a") as log:  # noqa: PTH123
            print(event, host, sys.argv[:1], file=log)
        raise OSError(f"The tests block {host}")


sys.addaudithook(guard)
