#!/usr/bin/env bash
#SBATCH --job-name=tagray
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
set -euo pipefail

exec .venv/bin/python "$@"
