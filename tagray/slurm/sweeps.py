"""Sweeps on a cluster. The login node asks through the cluster's folder, and the head runs them.

A driver cannot join Ray from the login node, and on the head it also outlives a logout.
Under sweeps/ID: `about` describes one, `request` and `stop` ask, and `exit` is its status.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tagray.slurm.state import ClusterState

INTERRUPTED = 130


def output_file(state: ClusterState, sweep: str) -> Path:
    return state.log(f"sweep-{sweep}")


def is_active(state: ClusterState, sweep: str) -> bool:
    entry = f"sweeps/{sweep}"
    return state.read(f"{entry}/about") is not None and state.read(f"{entry}/exit") is None


def active_sweeps(state: ClusterState) -> dict[str, dict[str, Any]]:
    sweeps = (name.split("/")[1] for name in state.names("sweeps/*/about"))
    return {s: state.read(f"sweeps/{s}/about") for s in sweeps if is_active(state, s)}


def request(state: ClusterState, sweep: str, about: dict[str, Any], call: dict[str, Any]) -> None:
    """call: Python's `arguments`, the working `folder`, and additions to the `environment`."""
    entry = f"sweeps/{sweep}"
    state.remove(f"{entry}/exit", f"{entry}/stop")
    output_file(state, sweep).write_bytes(b"")
    state.write(f"{entry}/about", about)
    state.write(f"{entry}/request", call)


class Drivers:
    """The head's side."""

    def __init__(self, state: ClusterState) -> None:
        self.state = state
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def tend(self) -> None:
        for name in self.state.names("sweeps/*/request"):
            call = self.state.read(name)
            self.state.remove(name)
            self._start(name.split("/")[1], call)
        for sweep, driver in list(self.running.items()):
            if self.state.read(f"sweeps/{sweep}/stop"):
                self.state.remove(f"sweeps/{sweep}/stop")
                driver.send_signal(signal.SIGINT)
            if driver.poll() is not None:
                self.state.write(f"sweeps/{sweep}/exit", self.running.pop(sweep).returncode)

    def interrupt(self, wait_s: float) -> None:
        for driver in self.running.values():
            driver.send_signal(signal.SIGINT)
        for driver in self.running.values():
            with suppress(subprocess.TimeoutExpired):
                driver.wait(wait_s)
            driver.kill()

    def _start(self, sweep: str, call: dict[str, Any]) -> None:
        if sweep in self.running:
            return
        with output_file(self.state, sweep).open("ab") as output:
            try:
                self.running[sweep] = subprocess.Popen(
                    [sys.executable, "-u", *call["arguments"]],
                    cwd=call["folder"],
                    env=os.environ | call["environment"] | self.state.client_environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            except OSError as error:
                output.write(f"{error}. The nodes must share this folder.\n".encode())
                self.state.write(f"sweeps/{sweep}/exit", 2)
