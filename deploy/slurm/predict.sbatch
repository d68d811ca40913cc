#!/bin/bash
# Runs `graphshard predict` with this script's arguments, on every node of the allocation.
# Remove a # to switch a directive on.
#SBATCH --job-name=graphshard-predict
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --open-mode=append
##SBATCH --gpus-per-node=4
##SBATCH --cpus-per-task=32
##SBATCH --account=my-account
##SBATCH --partition=my-queue

# Set-up lines go here, such as `module load` or `source .venv/bin/activate`.

# No srun: graphshard starts its own step on each node.
exec graphshard predict "$@"
