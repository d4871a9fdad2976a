import math

import click
import pytest
import torch
import yaml
from helpers import ROOT
from ray.autoscaler._private.util import prepare_config, validate_config

from tagray import TagrayError
from tagray.slurm import schedulers
from tagray.slurm.provider import SlurmProvider
from tagray.slurm.runner import START_COMMAND
from tagray.slurm.settings import NodeType, Site
from tagray.sweep.cluster import check_gpu
from tagray.sweep.text_models import _workers_precision

SHIPPED = [ROOT / "cluster.yaml", *sorted((ROOT / "cluster").glob("*.yaml"))]


def bootstrapped(path, **changes):
    config = prepare_config(yaml.safe_load(path.read_text()) | changes)
    config = SlurmProvider.fillout_available_node_types_resources(config)
    validate_config(config)
    return SlurmProvider.bootstrap_config(config)


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """SLURM's programs as a table of their answers, and a list of the calls."""
    answers, calls = (
        {"sinfo": "main*|infinite", "squeue": "", "sbatch": "7;site", "scancel": ""},
        [],
    )

    def call(*command, script=None):
        calls.append((command, script))
        if isinstance(answer := answers[command[0]], Exception):
            raise answer
        return answer

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(schedulers, "_call", call)
    monkeypatch.setattr(schedulers, "_has_slurm", lambda: True)
    return answers, calls


def started(path):
    config = bootstrapped(path)
    provider = SlurmProvider(config["provider"], config["cluster_name"])
    tags = {"ray-node-type": "head", "ray-user-node-type": "head"}
    provider.create_node(config["available_node_types"]["head"]["node_config"], tags, 1)
    provider.prepare_for_head_node(config)
    return provider


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_files_are_valid_and_their_heads_take_no_work(path):
    config = bootstrapped(path)
    validate_config(config)
    head, *workers = config["available_node_types"].values()
    assert (head["resources"], config["auth_mode"]) == ({}, "token")
    assert all(worker["resources"]["GPU"] for worker in workers)


def test_the_batch_script_and_its_options():
    site = Site(setup={"worker": ["module load cuda"]}, container="apptainer exec x.sif")
    assert site.script("worker", ["/my env/python", "$x"]) == (
        "#!/bin/bash\nset -e\nmodule load cuda\nexec apptainer exec x.sif '/my env/python' '$x'\n"
    )
    config = {
        "gpus": "a40:2",
        "time": "1:00:00",
        "account": None,
        "exclusive": True,
        "mail_type": "a b",
    }
    assert NodeType.parse(config, "here").sbatch_options() == [
        *("--nodes=1", "--ntasks=1", "--cpus-per-task=4", "--mem=16G", "--gres=gpu:a40:2"),
        *("--time=1:00:00", "--exclusive", "--mail-type=a b"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time: 12:00:00", "put `time` in quotes"),
        ("gres: gpu:1", "use `gpus`"),
        ("gpus: many", "here.gpus"),
        ("-p: gpu", "long option"),
    ],
)
def test_mistakes_in_a_node_config(text, message):
    with pytest.raises(TagrayError, match=message):
        NodeType.parse(yaml.safe_load(text), "here")


def test_a_token_in_the_setup_lines_is_refused():
    with pytest.raises(click.ClickException, match="remove the Hugging Face token"):
        bootstrapped(SHIPPED[0], setup_commands=[f"export HF_TOKEN=hf_{'x' * 30}"])


def test_every_form_of_time():
    forms = ["90", "89:60", "1:30:00", "0-1:30", "0-01:30:00"]
    assert [schedulers.minutes(form) for form in forms] == [90] * 5
    assert (schedulers.minutes("2-1"), schedulers.minutes("infinite")) == (2940, math.inf)


def test_jobs_inherit_no_identity_and_no_token(monkeypatch):
    dropped = [
        "SLURM_JOB_ID",
        "CUDA_VISIBLE_DEVICES",
        "RAY_CLOUD_INSTANCE_ID",
        "RAY_ADDRESS",
        "HF_TOKEN",
    ]
    for name in (*dropped, "SLURM_CONF", "HF_HOME", "TAGRAY_USER_HOME"):
        monkeypatch.setenv(name, "/x")
    environment = schedulers.job_environment()
    assert not environment.keys() & dropped
    assert [environment[name] for name in ("SLURM_CONF", "HF_HOME", "HOME")] == ["/x"] * 3


def test_squeue_is_cached_and_its_failure_is_not_an_empty_cluster(fake_slurm):
    (answers, calls), provider = fake_slurm, started(SHIPPED[0])
    calls.clear()
    assert (provider.non_terminated_nodes({}), provider.is_running("7"), calls) == (
        ["7"],
        False,
        [],
    )
    answers["squeue"] = TagrayError("Socket timed out")
    assert list(provider.jobs(max_age_s=0)) == ["7"]
    with pytest.raises(click.ClickException, match="Socket timed out"):
        SlurmProvider(provider.provider_config, "tagray").non_terminated_nodes({})


def test_a_refused_account_names_its_key(fake_slurm):
    fake_slurm[0]["sbatch"] = TagrayError("Invalid account or account/partition combination")
    with pytest.raises(click.ClickException, match=r"(?s)Invalid account.*`account`"):
        started(SHIPPED[0])


def test_the_login_node_plans_with_the_workers_precision(fake_slurm):
    started(ROOT / "cluster/a40.yaml")
    assert _workers_precision() == "fp16"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_an_unusable_gpu_is_an_error_outside_the_sandbox(monkeypatch):
    monkeypatch.setattr("ray.get_gpu_ids", lambda: ["0"])
    with pytest.raises(TagrayError, match="cannot use"):
        check_gpu()
    monkeypatch.setenv("TAGRAY_PRETEND_GPUS", "1")
    check_gpu()


def test_workers_that_keep_dying_at_the_start_are_not_submitted_for_ever(fake_slurm):
    (answers, _), provider = fake_slurm, started(SHIPPED[0])
    answers["squeue"] = "7|RUNNING|n1|None|1:00"

    def submit(job):
        answers["sbatch"] = job
        provider.create_node({}, {"ray-node-type": "worker", "ray-user-node-type": "gpu"}, 1)
        provider.state.log(job).write_text("modul: command not found")
        provider.jobs(max_age_s=0)

    for job in ("8", "9", "10"):
        submit(job)
    with pytest.raises(click.ClickException, match="modul: command not found"):
        submit("11")
    assert "ray up" in provider.state.read("problem")
    provider.prepare_for_head_node(bootstrapped(SHIPPED[0]))
    submit("11")
    assert provider.state.read("problem") is None


def test_a_head_that_would_never_start_is_cancelled(fake_slurm, capsys):
    (answers, calls), provider = fake_slurm, started(SHIPPED[0])
    answers["squeue"] = "7|PENDING||QOSMaxWallDurationPerJobLimit|1:00"
    provider.jobs(max_age_s=0)
    with pytest.raises(click.ClickException):
        provider.get_command_runner("", "7").run(START_COMMAND)
    assert "Edit `time`" in capsys.readouterr().out
    assert calls[-1][0] == ("scancel", "--quiet", "7")


def test_another_projects_cluster_is_not_reused(fake_slurm, monkeypatch):
    provider = started(SHIPPED[0])
    monkeypatch.setattr("sys.executable", "/other/.venv/bin/python")
    with pytest.raises(click.ClickException, match="cluster_name of its own"):
        provider.prepare_for_head_node(bootstrapped(SHIPPED[0]))
