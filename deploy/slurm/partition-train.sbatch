#!/bin/bash
# Cuts a graph on every node of the allocation, and then trains on the same nodes:
#   sbatch partition-train.sbatch graph.yaml --parts 16 --out parts/ -- parts/ --out run/
# The arguments before the -- are for `graphshard partition`, and the rest for `graphshard train`.
# Two minutes before the time limit the job stops and requeues itself, and then it goes on where it was.
# Remove a # to switch a directive on.
#SBATCH --job-name=graphshard-partition-train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=08:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
##SBATCH --gpus-per-node=4
##SBATCH --cpus-per-task=32
##SBATCH --account=my-account
##SBATCH --partition=my-queue

# Set-up lines go here, such as `module load` or `source .venv/bin/activate`.

cut_arguments=()
while (($#)) && [[ $1 != -- ]]; do
    cut_arguments+=("$1")
    shift
done
if (($# < 2)); then
    echo "Give both commands' arguments: sbatch partition-train.sbatch PARTITION... -- TRAIN..." >&2
    exit 2
fi
shift

# No srun: graphshard starts its own step on each node. It runs in the background because
# the shell handles a signal only between commands.
run() {
    (trap '' USR1; exec graphshard "$@") &
    launcher=$!
    interrupted=1
    while ((interrupted)); do
        interrupted=0
        wait "$launcher"
        status=$?
    done
}
trap 'kill -USR1 "$launcher"; interrupted=1; warned=1' USR1

# This file tells the job, once it is requeued, that the parts are its own and not an earlier job's.
is_cut=.graphshard-cut-$SLURM_JOB_ID
status=0
if [[ ! -e $is_cut ]]; then
    run partition "${cut_arguments[@]}"
fi
if ((status == 0)); then
    touch "$is_cut"
    if ((warned)); then  # the warning came as the cut ended
        status=75
    else
        run train "$@"
    fi
fi

if ((status == 75)); then  # stopped on request
    # One task of an array has the array's own ID, which would requeue every task.
    task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
    job=${task:-$SLURM_JOB_ID}
    # The stages and parts may be on these nodes' own disks. SLURM takes the list only from a job that waits, and
    # requeuing ends this script, so the signal for that is ignored.
    trap '' TERM
    scontrol requeue "$job"
    scontrol update JobId="$job" ReqNodeList="$SLURM_JOB_NODELIST"
else
    rm -f "$is_cut"
fi
exit "$status"
