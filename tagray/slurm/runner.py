"""What Ray would do over ssh, done with srun and the shared disk."""

import os
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, ClassVar

import click
from ray.autoscaler.command_runner import CommandRunnerInterface

from tagray.slurm.forwarding import forwarded
from tagray.slurm.schedulers import SMALLER_JOB, job_environment
from tagray.slurm.state import write_private

if TYPE_CHECKING:
    from tagray.slurm.provider import SlurmProvider

# The job starts Ray itself. This stands in for the command, and holds the words Ray looks for.
START_COMMAND = ": wait for ray start --autoscaling-config"
_RAYS_DASHBOARD_PORT = 8265


class JobRunner(CommandRunnerInterface):
    submitted: ClassVar[dict[str, Path]] = {}
    """Where the scripts of `ray submit` really are, by the place that it believes them to be."""

    def __init__(self, provider: SlurmProvider, job: str) -> None:
        self.provider, self.state, self.job = provider, provider.state, job

    def run(
        self,
        cmd: str | None = None,
        port_forward: list[tuple[int, int]] | None = None,
        with_output: bool = False,
        **_: Any,
    ) -> Any:
        cmd = cmd or ""
        # `ray stop` kills by name, the user's other clusters included. Ending the job is enough.
        if cmd == "ray stop" or cmd.startswith("mkdir -p ~"):
            return ""
        if "sudo shutdown" in cmd:
            raise click.ClickException("--stop would shut the node down. Use `ray down` instead.")
        if cmd.endswith(START_COMMAND):
            return self._wait_for_head()
        if cmd == "uptime" and self.state.read("head") is None:  # Ray's test of the connection.
            return ""
        with ExitStack() as stack:
            for local, remote in port_forward or []:
                head = self.state.read("head")
                port = head["dashboard_port"] if remote == _RAYS_DASHBOARD_PORT else remote
                stack.enter_context(forwarded(local, self._address(head), port))
            return self._execute(cmd, with_output) if cmd else Event().wait()

    def _address(self, head: dict[str, Any]) -> str:
        if head["job"] == self.job:
            return head["address"].rpartition(":")[0]
        return str(self.provider.internal_ip(self.job))

    def _wait_for_head(self) -> str:
        """However long it is queued. Success means that the head has passed a health check."""
        reported = None
        while (self.state.read("head") or {}).get("job") != self.job:
            if (job := self.provider.jobs(max_age_s=3).get(self.job)) is None:
                click.echo(f"The head ended before Ray was up. {self.state.log_tail(self.job)}")
                raise click.ClickException("The head did not start.")
            if job.never_starts:
                self.provider.terminate_node(self.job)
                click.echo(f"SLURM would never start the head ({job.reason}). {SMALLER_JOB}")
                raise click.ClickException("The head did not start.")
            if job.state == "PENDING" and job.reason not in (reported, "", "None"):
                click.echo(f"The head, job {self.job}, is queued ({job.reason}).", err=True)
                reported = job.reason
            time.sleep(0.5)
        return ""

    def _execute(self, cmd: str, with_output: bool) -> Any:
        if self.state.read("head") is None:
            raise click.ClickException("The head is not up yet. `tagray status` shows why.")
        for believed, real in self.submitted.items():
            cmd = cmd.replace(f"python {believed}", f"python {shlex.quote(str(real))}", 1)
        environment = job_environment() | self.state.client_environment()
        programs = Path(self.state.read("launch")["python"]).parent
        environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
        script = self.provider.site.script("head", ["bash", "-c", cmd])
        command = [*self.provider.scheduler.inside(self.job), "bash", "-c", script]
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE if with_output else None
        )
        if done.returncode:
            raise click.exceptions.Exit(done.returncode)
        return done.stdout or ""

    def run_rsync_up(self, source: str, target: str, options: Any = None) -> None:
        """The nodes share the user's home, so Ray's fixed places in it are not written to."""
        if target == "~/ray_bootstrap_config.yaml":
            write_private(self.state.ray_config, Path(source).read_bytes())
        elif target == "~/.ray/auth_token":
            if not self.state.token_file.exists():  # A running head keeps the one it has.
                write_private(self.state.token_file, Path(source).read_bytes())
        elif target == f"~/{Path(source).name}":
            self.submitted[target] = Path(source).resolve()
        else:
            self.run_rsync_down(source, target)

    def run_rsync_down(self, source: str, target: str, options: Any = None) -> None:
        start, end = Path(source).expanduser(), Path(target).expanduser()
        if end.exists() and end.samefile(start):
            return
        if start.is_dir():
            shutil.copytree(start, end, dirs_exist_ok=True)
        else:
            shutil.copy(start, end)

    def remote_shell_command_str(self) -> str:
        return shlex.join([*self.provider.scheduler.inside(self.job), "bash"])
