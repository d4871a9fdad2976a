# A site with A40s, modules and Conda, whose torch build has no bf16: the language models use fp16.
cluster_name: a40
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: external
  module: tagray.slurm.provider.SlurmProvider
  precision: fp16

setup_commands:
  - source "$(conda info --base)/etc/profile.d/conda.sh"
  - conda activate tagray
head_setup_commands: []
worker_setup_commands:
  - module load cuda

head_node_type: head
available_node_types:
  head:
    node_config: {partition: general, time: "24:00:00", cpus: 2, memory_gb: 16, qos: medium}
  a40:
    node_config: {partition: general, time: "04:00:00", gpus: "a40:1", cpus: 8, memory_gb: 64}
