"""What cluster.yaml says, and the batch script and sbatch options that follow from it."""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from tagray.errors import TagrayError, unknown

WARNING_S = 120
"""How long before its time limit a head is told to stop its sweeps."""

_OUR_OPTIONS = {
    "clusters": "run `ray up` on that cluster's login node",
    **dict.fromkeys(["gres", "gpus-per-node", "gpus-per-task"], "use `gpus`"),
    **dict.fromkeys(["cpus-per-task", "cpus-per-gpu"], "use `cpus`"),
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], "use `memory_gb`"),
    **dict.fromkeys(["nodes", "ntasks", "array"], "each job is one Ray node; use `max_workers`"),
    **dict.fromkeys(["job-name", "output", "error", "signal", "wrap", "requeue"], "tagray sets it"),
}
_RAYS_KEYS = (
    *("type", "module", "use_internal_ips", "disable_node_updaters"),
    *("disable_launch_config_check", "_config_cache_path", "node_types"),
)


class _Section(BaseModel):
    @classmethod
    def parse(cls, values: dict[str, Any] | None, place: str) -> Self:
        try:
            return cls.model_validate({k: v for k, v in (values or {}).items() if v is not None})
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join([place, *map(str, first["loc"][:1])])
            raise TagrayError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from None


class Site(_Section):
    """The `provider` section."""

    setup: dict[str, list[str]] = {}
    """The shell lines of the head and of a worker, from Ray's `setup_commands`."""
    container: str = ""
    """The start of a command that runs the rest of its line in a container."""
    precision: Literal["fp32", "bf16", "fp16"] = "bf16"
    """The language models' default on the GPU workers, which the login node cannot see."""
    dashboard: bool = True

    @model_validator(mode="before")
    @classmethod
    def _check(cls, values: dict[str, Any]) -> dict[str, Any]:
        for key in values.keys() - {*cls.model_fields, *_RAYS_KEYS}:
            raise ValueError(unknown("key", key, cls.model_fields))
        if re.search(r"\bhf_\w{20}", f"{values.get('setup')} {values.get('container')}"):
            raise ValueError(
                "remove the Hugging Face token, which would be written into job scripts. Jobs do "
                "not need it, since the login node fetches the models."
            )
        return values

    def script(self, role: str, command: Sequence[str]) -> str:
        """`exec`, so that SLURM's signals reach the command."""
        last = " ".join(filter(None, ["exec", self.container, shlex.join(command)]))
        return "\n".join(["#!/bin/bash", "set -e", *self.setup.get(role, ()), last, ""])


class NodeType(_Section):
    """A `node_config` section. Keys that are not listed here are sbatch's own."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    cpus: PositiveInt = 4
    memory_gb: PositiveInt = 16
    gpus: Annotated[str, Field(pattern=r"^([\w.-]+:)?\d+$")] = "0"

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, value in self.options.items():
            if key in _OUR_OPTIONS:
                raise ValueError(f"`{key}` cannot be set here: {_OUR_OPTIONS[key]}.")
            if not re.fullmatch(r"[a-z][a-z-]+", key) or isinstance(value, list | dict):
                raise ValueError(f"`{key}` must be a long option of sbatch, with a single value.")
            if key == "time" and not isinstance(value, str):
                raise ValueError('put `time` in quotes ("12:00:00"), or YAML reads it as a number.')
        return self

    @property
    def options(self) -> dict[str, Any]:
        return {key.replace("_", "-"): value for key, value in (self.model_extra or {}).items()}

    @property
    def resources(self) -> dict[str, int]:
        gpus = int(self.gpus.rpartition(":")[2])
        return {"CPU": self.cpus, "GPU": gpus, "memory": task_memory(self.memory_gb << 30)}

    def sbatch_options(self) -> list[str]:
        """Arguments, not #SBATCH lines, so that no value is ever read by a shell."""
        options = {"nodes": 1, "ntasks": 1, "cpus-per-task": self.cpus, "mem": f"{self.memory_gb}G"}
        options |= {"gres": self.resources["GPU"] > 0 and f"gpu:{self.gpus}", **self.options}
        return [
            f"--{key}" if value is True else f"--{key}={value}"
            for key, value in options.items()
            if value is not False
        ]


def task_memory(job_bytes: int) -> int:
    """What Ray may hand out of a job's memory. The rest is for Ray itself."""
    return job_bytes * 4 // 5
