#!/bin/bash
# Runs `graphshard train` with this script's arguments, on every node of the allocation.
# Two minutes before the time limit the job writes a checkpoint and requeues itself, and then it resumes.
# Remove a # to switch a directive on.
#SBATCH --job-name=graphshard-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
##SBATCH --gpus-per-node=4
##SBATCH --cpus-per-task=32
##SBATCH --account=my-account
##SBATCH --partition=my-queue

# Set-up lines go here, such as `module load` or `source .venv/bin/activate`.

# No srun: graphshard starts its own step on each node. It runs in the background because
# the shell handles a signal only between commands.
(trap '' USR1; exec graphshard train "$@") &
launcher=$!
trap 'kill -USR1 "$launcher"; interrupted=1' USR1
interrupted=1
while ((interrupted)); do
    interrupted=0
    wait "$launcher"
    status=$?
done

if ((status == 75)); then  # stopped at a checkpoint
    # One task of an array has the array's own ID, which would requeue every task.
    task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit "$status"
