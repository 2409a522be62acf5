#!/bin/bash
# A custom batch script: replace `srun torchrun` with `launchpad run`.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
# With these two lines, the job saves and requeues before its time limit, and keeps its output.
#SBATCH --requeue
#SBATCH --open-mode=append

# The entire script runs again after a requeue, so nothing here may delete checkpoints.
launchpad run train.py --gpus 8 -- --lr 3e-4
