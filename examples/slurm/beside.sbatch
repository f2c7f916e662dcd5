#!/bin/bash
# A server beside each node's torchrun. From this folder: PHOTOS=/data/train sbatch beside.sbatch
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=32 --gpus-per-node=4
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
workers=$((SLURM_CPUS_PER_TASK - SLURM_GPUS_ON_NODE))  # Each rank keeps a core.

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit \
    loader-server run --config data.yaml --workers "$workers" -- \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$first:$port" --rdzv-id="$SLURM_JOB_ID" \
    train.py data.yaml
