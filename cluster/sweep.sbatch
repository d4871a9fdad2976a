#!/bin/bash
# Runs a sweep on a fixed allocation, and requeues itself at the time limit until it is done.
# For sites that forbid sbatch on compute nodes, and for unattended runs. On the login node:
#
#   python sweeps/sheaformer_grid.py --dataset cora --fetch
#   env -u HF_TOKEN sbatch cluster/sweep.sbatch sweeps/sheaformer_grid.py --dataset cora
#
#SBATCH --job-name=tagray
#SBATCH --nodes=2
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -e
unset HF_TOKEN HUGGING_FACE_HUB_TOKEN

# Your own set-up lines go here. `python` is that of the shell that ran sbatch.

exec python -m tagray.slurm.allocation "$@"
