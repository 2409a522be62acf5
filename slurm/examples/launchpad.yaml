# Copy this beside your training script, and change the names to your cluster's.
#   launchpad submit --profile debug train.py --lr 3e-4
#   launchpad submit --profile full train.py --lr 3e-4
on: slurm
account: my-lab
modules: [cuda/12.4]
setup:
  - source ~/envs/train/bin/activate

profiles:
  debug:
    partition: debug
    gpus: 1
    time: 20m
    requeue: false

  full:
    partition: gpu
    nodes: 4
    gpus: 8
    gpu_type: h100
    cpus: 96
    memory: 900G
    time: 24h
    signal_lead_time: 10m  # enough to finish a step and write a checkpoint
    sbatch:
      - --exclusive
      - --mail-type=FAIL

  container:
    partition: gpu
    nodes: 2
    gpus: 8
    time: 12h
    modules:
    setup:
    container: /shared/images/train.sqsh  # Pyxis; for Apptainer, `apptainer: train.sif`
    container_mounts: [/shared/datasets]
