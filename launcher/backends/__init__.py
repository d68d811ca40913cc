"""How an agent is started on each host: locally, over ssh or under SLURM."""
