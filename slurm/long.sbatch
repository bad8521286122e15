#!/bin/bash
#SBATCH --job-name=long
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
#SBATCH --time=24:00:00
# Warn this shell alone (B:) five minutes before the limit: time to checkpoint, and to merge.
#SBATCH --signal=B:USR1@300
# Beside other jobs, the share of the CPU and RAM is only an estimate.
#SBATCH --exclusive
#
# A long job that stops, and saves its result, before the time limit:
#     sbatch long.sbatch ./solver input.txt
# Add your account, partition and modules. Set STOP_SIGNAL to the signal on which the
# program saves its state and exits, if that is not TERM.
set -u
# Through scancel, which signals the ranks. SIGTERM to srun would kill them outright.
trap 'echo "The time limit is near."; scancel --signal="${STOP_SIGNAL:-TERM}" "$SLURM_JOB_ID"' USR1
# If the program runs on to the limit, the shell must still outlive hpcenergy.
trap : TERM

result="energy-$SLURM_JOB_ID.h5"
# In the background, since a shell runs no trap while it waits for a foreground command.
hpcenergy --quiet --output "$result" srun "$@" &
job=$!
# Each trap ends a wait early.
while kill -0 "$job" 2>/dev/null; do
    wait "$job"
done
wait "$job"
status=$?
hpcenergy summarize "$result"
exit "$status"
