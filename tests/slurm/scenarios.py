"""What a user does on the sandbox's login node. test_sandbox.py runs each in a SLURM of its own."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import yaml

ROOT = Path(__file__).parents[2]


def sh(command, succeeds=True, **options):
    done = subprocess.run(
        command, shell=True, text=True, capture_output=True, timeout=900, **options
    )
    assert (done.returncode == 0) == succeeds, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout + done.stderr


def start(command, log):
    with Path(log).open("w") as output:
        return subprocess.Popen(shlex.split(command), stdout=output, stderr=subprocess.STDOUT)


def wait_until(condition, what):
    deadline = time.monotonic() + 420
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}"
        time.sleep(0.3)
    print(time.strftime("%X"), what, flush=True)
    return result


def variant(path, top=None, head=None, **worker):
    """The shipped file with edits, and without the dashboard, which is slow to start."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text()) | (top or {})
    config["provider"]["dashboard"] = False
    config["available_node_types"]["head"]["node_config"] |= head or {}
    config["available_node_types"]["gpu"]["node_config"] |= worker
    Path(path).write_text(yaml.safe_dump(config))
    return path


def jobs(*options):
    return subprocess.check_output(["/usr/bin/squeue", "-h", "-o%i", *options], text=True).split()


def stored():
    return len(list(Path("results/runs").glob("*.json")))


def held():
    return sorted(path.name.removeprefix("held-") for path in Path().glob("held-*"))


def let_through(runs):
    Path("gate").write_text(str(runs))
    time.sleep(0.5)
    for path in Path().glob("held-*"):
        path.unlink()


def assert_nothing_is_left():
    assert jobs() == []

    def ray_processes():
        names = [p.info["name"] for p in psutil.process_iter(["name"]) if p.pid != os.getpid()]
        return [name for name in names if name.startswith(("ray", "gcs", "python", "slurmstepd"))]

    wait_until(lambda: not ray_processes(), "no process is left")
    for process in psutil.process_iter(["name"]):
        if process.info["name"] == "slurmd":
            on_node = Path(f"/proc/{process.pid}/root/tmp").glob("tagray-*")
            assert [path for path in on_node if not Path("/tmp", path.name).exists()] == []


def commands(sweep):
    """The unedited cluster.yaml, each of Ray's commands, and a second cluster on the same node."""
    shutil.copy(ROOT / "cluster.yaml", ".")
    sh("ray up -y cluster.yaml", env=os.environ | {"HF_TOKEN": "hf_secret"})
    [head] = jobs()
    node = sh(f"squeue -h -j {head} -o%N").strip()
    assert f"on {node}" in sh("ray exec cluster.yaml 'echo on $(hostname)'")
    assert f"in {node}" in sh("ray attach cluster.yaml", input="echo in $(hostname)\n")
    sh("ray exec cluster.yaml false", succeeds=False)
    assert "ray down" in sh("ray exec cluster.yaml --stop true", succeeds=False)
    Path("probe.py").write_text("import ray; ray.init(); print('nodes:', len(ray.nodes()))")
    assert "nodes: 1" in sh("ray submit cluster.yaml probe.py")
    assert not (Path.home() / "probe.py").exists()
    assert not (Path.home() / "ray_bootstrap_config.yaml").exists()

    state = Path(os.environ["XDG_STATE_HOME"], "tagray/clusters/tagray")
    assert [oct(p.stat().st_mode & 0o777) for p in (state, state / "token")] == ["0o700", "0o600"]
    sh(f"grep -rq hf_secret {state} $SANDBOX/slurm $SANDBOX/spool", succeeds=False)

    forwarder = start("ray dashboard cluster.yaml --port 8300", "dashboard.log")

    def status(token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            url = urllib.request.Request("http://127.0.0.1:8300/api/jobs/", headers=headers)
            return urllib.request.urlopen(url).status
        except urllib.error.URLError as error:
            return getattr(error, "code", None)

    assert wait_until(lambda: status(None), "the dashboard answers") == 401
    assert status((state / "token").read_text().strip()) == 200
    forwarder.terminate()
    forwarder.wait()

    hostile = "x'; touch hacked; $(touch hacked) \"y"
    other = variant("other.yaml", {"cluster_name": "other"}, {"nodelist": node, "comment": hostile})
    sh(f"ray up -y {other}")
    assert sh("squeue -h -n ray-other -o'%N %k'").strip() == f"{node} {hostile}"
    assert not Path("hacked").exists()
    assert "TAGRAY_CLUSTER" in sh(sweep, succeeds=False)
    sh(f"ray down -y {other}")
    assert jobs() == [head]

    assert "Running on the cluster tagray" in sh(sweep)
    sh("ray down -y cluster.yaml")
    assert_nothing_is_left()


def one_sweep(sweep):
    sh(f"ray up -y {variant('cluster.yaml', {'max_workers': 1})}")
    assert "Running on the cluster tagray" in sh(sweep)
    sh("ray down -y cluster.yaml")


def refusals(sweep):
    for edit, reason, key in (
        ({"partition": "gpuu"}, "Invalid partition", "`partition`"),
        ({"gpus": "h100:1"}, "configuration is not available", "`gpus`"),
        ({"time": "2-00:00:00"}, "over the limit of 1-00:00:00", "`time`"),
        ({"colour": "red"}, "unrecognized option", "the options"),
    ):
        printed = sh(f"ray up -y {variant('bad.yaml', **edit)}", succeeds=False)
        for part in (reason, key, "available_node_types.gpu.node_config"):
            assert part in printed, printed
        assert "Traceback" not in printed
        assert jobs() == []
    broken = variant("bad.yaml", {"setup_commands": ["modul load cuda"]})
    assert "modul: command not found" in sh(f"ray up -y {broken}", succeeds=False)
    assert "is not running" in sh(sweep, succeeds=False)
    sh(f"ray down -y {broken}")
    assert_nothing_is_left()


def faults(sweep):
    """One sweep meets a full queue, a logout, a failing squeue, a lost worker and lost heads."""
    Path("bin").mkdir()
    Path("bin/squeue").write_text(
        f'#!/bin/sh\n[ ! -e {Path.cwd()}/outage ] && exec /usr/bin/squeue "$@"'
    )
    Path("bin/squeue").chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}/bin:{os.environ['PATH']}"
    file = variant("cluster.yaml", {"max_workers": 2, "idle_timeout_minutes": 0.2}, gpus=2, cpus=1)
    config = yaml.safe_load(Path(file).read_text())
    types = config["available_node_types"]
    types["gpu"]["max_workers"] = 1
    types["typed"] = {
        **types["gpu"],
        "node_config": types["gpu"]["node_config"] | {"gpus": "a100:2"},
    }
    Path(file).write_text(yaml.safe_dump(config))
    sh(f"ray up -y {file}")
    [head] = jobs()

    blocker = sh("sbatch --parsable -N2 --gres=gpu:2 -o /dev/null --wrap 'sleep 900'").strip()
    let_through(0)
    watcher = start(sweep, "first.log")
    wait_until(lambda: "is queued" in Path("first.log").read_text(), "the workers are queued")
    assert "pending" in sh("tagray status")
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(300) == 130
    assert "still running on the cluster" in Path("first.log").read_text()
    sh(f"scancel {blocker}")

    watcher = start(sweep, "second.log")
    wait_until(lambda: len(held()) == 2, "both workers train")
    assert "Attaching" in Path("second.log").read_text()
    workers = held()
    Path("outage").touch()
    let_through(4)
    wait_until(lambda: stored() >= 4, "runs are stored while squeue fails")
    time.sleep(20)
    Path("outage").unlink()
    assert sorted(jobs()) == sorted([head, *workers])
    status = sh("tagray status")
    assert f"{stored()} of 16 runs" in status
    assert " typed " in status

    sh(f"scancel {workers[0]}")
    wait_until(lambda: set(held()) - set(workers), "another worker takes over")
    let_through(8)
    wait_until(lambda: stored() >= 8, "training goes on")

    sh("scontrol update nodename=n2,n3 state=drain reason=test")
    sh(f"scancel {workers[1]}")
    wait_until(lambda: jobs("-tPD"), "a worker is queued")
    sh(f"scancel --batch --signal=USR1 {head}")  # What SLURM sends before the time limit.
    assert watcher.wait(300) == 2
    assert "ray up" in Path("second.log").read_text()
    wait_until(lambda: not jobs(), "no worker outlives the head")
    sh("scontrol update nodename=n2,n3 state=resume")

    sh(f"ray up -y {file}")
    let_through(11)
    watcher = start(sweep, "third.log")
    wait_until(lambda: stored() >= 11, "a new head continues")
    sh(f"scancel {min(jobs(), key=int)}")
    assert watcher.wait(300) == 2

    Path("gate").unlink()
    sh(f"ray up -y {file}")
    sh(sweep)
    wait_until(lambda: len(jobs()) == 1, "idle workers are released")
    sh(f"ray down -y {file}")
    assert_nothing_is_left()


def batch_job(sweep):
    let_through(4)
    options = "--parsable --cpus-per-task=1 --output=batch.log"
    job = sh(
        f"sbatch {options} {ROOT}/cluster/sweep.sbatch {sweep.removeprefix('python ')}"
    ).strip()
    wait_until(lambda: stored() >= 4, "the first allocation trains")
    sh(f"scancel --batch --signal=USR1 {job}")
    wait_until(lambda: "Restarts=1" in sh(f"scontrol show job {job}"), "the job requeues itself")
    wait_until(lambda: "JobState=PENDING" in sh(f"scontrol show job {job}"), "it is queued again")
    assert stored() < 16
    Path("gate").unlink()
    # SLURM would wait two minutes. A start within the second of the requeue gets a credential
    # that the nodes take for the revoked one.
    sh(f"scontrol update job {job} StartTime=now+5")
    wait_until(lambda: not jobs(), "it finishes")
    ended = sh(f"scontrol show job {job}")
    assert "JobState=COMPLETED" in ended, ended + Path("batch.log").read_text()
    assert_nothing_is_left()


if __name__ == "__main__":
    # A test run in the background ignores Ctrl-C, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        globals()[sys.argv[1]](sys.argv[2])
    finally:
        shutil.copytree(os.environ["XDG_STATE_HOME"], "state")  # For the logs.
