#!/bin/bash
# CPU nodes that feed GPU nodes. From this folder: PHOTOS=/data/train sbatch feeders.sbatch
# The first server writes the key file in ~/.config/loader-server, so all nodes must share your home folder.
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=16 --gpus-per-node=4
#SBATCH hetjob
#SBATCH --nodes=3 --ntasks-per-node=1 --cpus-per-task=64
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_0" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
servers=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1"); do
    servers+=("tcp://$node:$((port + 1))")
done
export LOADER_SERVER_SOCKET_DIR="${LOADER_SERVER_SOCKET_DIR:-/tmp}/loader-$SLURM_JOB_ID"  # Jobs may share a node.

# Trainers wait for the servers, and continue when one ends. SLURM ends this step with the job.
srun --het-group=1 --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_1" --kill-on-bad-exit=0 --wait=0 \
    loader-server --config data.yaml --address "tcp://*:$((port + 1))" &

srun --het-group=0 --cpus-per-task="$SLURM_CPUS_PER_TASK_HET_GROUP_0" --kill-on-bad-exit \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES_HET_GROUP_0" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$first:$port" --rdzv-id="$SLURM_JOB_ID" \
    train.py "${servers[@]}"
