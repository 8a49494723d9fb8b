#!/usr/bin/env bash
#SBATCH --job-name=sluice
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#
# Usage: sbatch slurm.sh /path/to/sluice job.yaml [OVERRIDE...]
#
# The ranks find one another through job.json, so the output folder must be on a file system that the nodes share.
# With --gpus-per-node each task sees all of its node's GPUs, which NCCL needs for its fastest paths.
# The job is ended 30 s after its first task, unless you set SLURM_WAIT=0, as a job with failure.min_ranks must.
set -euo pipefail
srun --kill-on-bad-exit=0 --no-kill --wait="${SLURM_WAIT:-30}" "$1" worker "${@:2}"
