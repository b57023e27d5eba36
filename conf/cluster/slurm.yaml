name: slurm
timeout_minutes: 240
