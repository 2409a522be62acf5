#!/bin/bash
#SBATCH --job-name=train
#SBATCH --partition=gpu
#SBATCH --account=lab
#SBATCH --qos=high
#SBATCH --constraint="ib&fast"
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=h100:8
#SBATCH --mem=900G
#SBATCH --time=1-12:00:00
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --exclusive
# shellcheck disable=SC1090,SC1091

# `launchpad submit` passes the run directory, with its code snapshot. Without it, one is created.
export LAUNCHPAD_RUN=${1-}
set --
type module &>/dev/null || source /etc/profile
set -e
cd /home/me/project
module load cuda/12.4 gcc
source ~/env/bin/activate
export LAUNCHPAD_CONFIG=''
export LAUNCHPAD_REQUEUE=1
export A=1

# One supervisor on each node. They save and requeue before the time limit and on preemption.
exec launchpad batch -- \
  srun --ntasks-per-node=1 --export=ALL --kill-on-bad-exit=0 --wait=120 \
  launchpad run --gpus=8 --nodes=2 -- \
  train.py --lr 3e-4
