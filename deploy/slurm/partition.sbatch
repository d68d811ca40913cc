#!/bin/bash
# Runs `graphshard partition` with this script's arguments, on every node of the allocation.
# After a failure or the time limit, submit it again: it goes on from the last finished stage.
# Remove a # to switch a directive on.
#SBATCH --job-name=graphshard-partition
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=02:00:00
#SBATCH --open-mode=append
##SBATCH --cpus-per-task=4
##SBATCH --account=my-account
##SBATCH --partition=my-queue

# Set-up lines go here, such as `module load` or `source .venv/bin/activate`.

# No srun: graphshard starts its own step on each node.
exec graphshard partition "$@"
