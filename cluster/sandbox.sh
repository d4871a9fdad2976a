#!/bin/bash
# Runs a command on the login node of a throwaway SLURM, and returns its exit status.
#
#   cluster/sandbox.sh bash -c 'ray up -y cluster.yaml && python sweeps/sheaformer_grid.py'
#
# The login node and three compute nodes each have their own network, name, processes and /tmp,
# with no route out. n2 and n3 have two pretend GPUs each. It needs root, and Debian's slurmctld,
# slurmd, slurm-client, munge and iproute2.
set -euo pipefail
self=$(realpath "$0")

private_tmp() {  # Folders that /tmp already holds stay shared, since the work may be in one.
    mount -t tmpfs tmpfs /dev/shm
    mount -t tmpfs tmpfs /tmp
    for folder in "$SANDBOX"/shared-tmp/*/; do
        [ -d "$folder" ] || continue
        mkdir "/tmp/$(basename "$folder")"
        mount --rbind "$folder" "/tmp/$(basename "$folder")"
    done
    cd "$PWD"
}

configure() {
    cat > "$SLURM_CONF" <<CONF
ClusterName=sandbox
SlurmctldHost=login
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$SANDBOX/munge.sock
StateSaveLocation=$SANDBOX/slurm
SlurmdSpoolDir=$SANDBOX/spool/%n
SlurmctldPidFile=$SANDBOX/slurmctld.pid
SlurmdPidFile=$SANDBOX/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=15
GresTypes=gpu
NodeName=n1 CPUs=8 RealMemory=64000
NodeName=n[2-3] CPUs=8 RealMemory=64000 Gres=gpu:a100:2
PartitionName=main Nodes=ALL Default=YES MaxTime=1-00:00:00 AllowAccounts=ALL
CONF
    echo "NodeName=n[2-3] Name=gpu Type=a100 File=$SANDBOX/gpu[0-1]" > "$SANDBOX/gres.conf"
    echo "CgroupPlugin=cgroup/v1" > "$SANDBOX/cgroup.conf"
    for gpu in 0 1; do mknod "$SANDBOX/gpu$gpu" c 1 $((3 + 2 * gpu)); done
    printf '%s\n' '127.0.0.1 localhost' '10.77.0.10 login' 10.77.0.{1\ n1,2\ n2,3\ n3} > "$SANDBOX/hosts"
    mount --bind "$SANDBOX/hosts" /etc/hosts
    : > "$SANDBOX/resolv.conf"
    mount --bind "$SANDBOX/resolv.conf" /etc/resolv.conf
    (umask 077; head -c 64 /dev/urandom | base64 -w0 | tee "$SANDBOX/munge.key" > "$RAY_AUTH_TOKEN_PATH")
}

start_node() {
    unshare --net --uts --ipc --pid --mount --fork --mount-proc "$self" --node "$1" \
        &> "$SANDBOX/n$1.log" &
    until [ -e "$SANDBOX/n$1.waiting" ]; do sleep 0.05; done
    ip link add "to-n$1" type veth peer name eth0 netns $!
    ip link set "to-n$1" master bridge0 up
}

case "${1:-}" in
--node)
    hostname "n$2"
    private_tmp
    touch "$SANDBOX/n$2.waiting"
    until ip link set eth0 up 2> /dev/null; do sleep 0.05; done
    ip address add "10.77.0.$2/24" dev eth0
    ip link set lo up
    slurmd -D -N "n$2" &
    wait  # As process 1, this shell reaps what jobs leave.
    ;;
--login)
    shift
    mount -t tmpfs tmpfs "$SANDBOX"
    mkdir -p "$SANDBOX"/{shared-tmp,slurm,spool,state}
    mount --rbind /tmp "$SANDBOX/shared-tmp"
    export SLURM_CONF=$SANDBOX/slurm.conf XDG_STATE_HOME=$SANDBOX/state
    export RAY_AUTH_TOKEN_PATH=$SANDBOX/ray-token TAGRAY_PRETEND_GPUS=1
    hostname login
    private_tmp
    configure
    ip link set lo up
    ip link add bridge0 type bridge
    ip address add 10.77.0.10/24 dev bridge0
    ip link set bridge0 up
    munged --foreground --force --key-file="$SANDBOX/munge.key" --socket="$SANDBOX/munge.sock" \
        --pid-file="$SANDBOX/munge.pid" --seed-file="$SANDBOX/munge.seed" &> "$SANDBOX/munge.log" &
    until [ -S "$SANDBOX/munge.sock" ]; do sleep 0.05; done
    slurmctld -D -c &> "$SANDBOX/slurmctld.log" &
    for node in 1 2 3; do start_node $node; done
    until [ "$(sinfo -h -t idle -o %D 2> /dev/null)" = 3 ]; do
        [ $SECONDS -lt 90 ] || { tail "$SANDBOX"/*.log >&2; exit 125; }
        sleep 0.3
    done
    "$@" && exit 0 || exit $?  # When process 1 ends, the kernel ends all the others.
    ;;
"")
    echo "Usage: $0 COMMAND..." >&2
    exit 2
    ;;
*)
    for program in slurmctld slurmd sbatch munged ip unshare; do
        command -v $program > /dev/null || { echo "The sandbox needs $program." >&2; exit 125; }
    done
    SANDBOX=$(mktemp -d /var/tmp/slurm-sandbox-XXXXXX)
    export SANDBOX
    trap 'rmdir "$SANDBOX"' EXIT
    setpriv --pdeathsig KILL \
        unshare --net --uts --ipc --pid --mount --kill-child --mount-proc "$self" --login "$@"
    ;;
esac
