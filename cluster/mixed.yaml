# Two kinds of GPU, one of them pre-emptible, with every job inside an Apptainer image.
# Run `ray up` with a Python that has the same path in the image.
cluster_name: mixed
max_workers: 10
idle_timeout_minutes: 2

provider:
  type: external
  module: tagray.slurm.provider.SlurmProvider
  container: apptainer exec --nv --bind /scratch,/etc/slurm,/run/munge tagray.sif

setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_node_type: head
available_node_types:
  head:
    node_config: {partition: cpu, account: my-lab, time: "2-00:00:00", cpus: 2, memory_gb: 16}
  a100:
    max_workers: 2
    node_config:
      {partition: gpu, account: my-lab, time: "12:00:00", gpus: "a100:2", cpus: 16, memory_gb: 128}
  spare:
    max_workers: 8
    node_config:
      {partition: preempt, account: my-lab, time: "02:00:00", gpus: "l40s:1", cpus: 8, memory_gb: 64}
