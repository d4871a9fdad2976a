# `ray up cluster.yaml` starts Ray on SLURM, or on this machine if it has no SLURM.
# docs/slurm.md explains each key, and cluster/ has examples.
cluster_name: tagray
max_workers: 4              # GPU jobs at once. They start when a sweep needs them,
idle_timeout_minutes: 5     # and end after this long without work.

provider:
  type: external
  module: tagray.slurm.provider.SlurmProvider

setup_commands: []          # Shell lines that each job runs first, such as ["module load cuda"].
head_setup_commands: []
worker_setup_commands: []

head_node_type: head
available_node_types:
  head:                     # Runs the sweeps' drivers, and trains nothing.
    node_config:
      partition:            # Empty means the site's default.
      account:
      time: "12:00:00"
      cpus: 2
      memory_gb: 16
  gpu:
    node_config:
      partition:
      account:
      time: "04:00:00"
      gpus: 1               # Or with a type: a100:2
      cpus: 4
      memory_gb: 32
      # Any other key goes to sbatch, such as `qos: short` or `exclusive: true`.
