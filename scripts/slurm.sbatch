#!/bin/bash
# From the checkout, which all nodes must see:
#   sbatch --nodes=4 scripts/slurm.sbatch run_dir=/shared/runs/7b experiment=c4_7b
# The run saves and stops three minutes before the time limit. The same command, or a requeue, resumes it.
#SBATCH --job-name=galore-fp8
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

ranks=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))
address=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
port=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-150}

# Only the node knows its number, so a shell there adds it. `exec` lets signals reach the launcher.
# shellcheck disable=SC2016
exec srun --kill-on-bad-exit=1 \
    bash -c 'exec "$0" -m accelerate.commands.launch --machine_rank "$SLURM_NODEID" "$@"' \
    "${PYTHON:-.venv/bin/python}" --config_file scripts/accelerate/several_nodes.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$ranks" \
    --main_process_ip "$address" --main_process_port "$port" \
    train.py "$@"
