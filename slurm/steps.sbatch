#!/bin/bash
#SBATCH --job-name=steps
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
#SBATCH --time=01:00:00
# Beside other jobs, the share of the CPU and RAM is only an estimate.
#SBATCH --exclusive
#
# Several steps, one after another, summed into one result:
#     sbatch steps.sbatch './mesh input.txt' './solver input.txt' './analyse'
# Add your account, partition and modules. The time between steps is not counted.
set -u
# At the time limit the shell must outlive hpcenergy, which still has the result to write.
stopped=
trap 'stopped=yes' TERM

# A requeued job starts again, so each attempt has a folder of its own.
folder="energy-$SLURM_JOB_ID${SLURM_RESTART_COUNT:+.$SLURM_RESTART_COUNT}"
mkdir -p "$folder" || exit
number=0 status=0

# step SRUN-OPTIONS PROGRAM ARGS. Once one has failed, the rest are skipped.
step() {
    [[ $status == 0 && -z $stopped ]] || return
    number=$((number + 1))
    hpcenergy --quiet --output "$folder/step-$number.h5" srun "$@"
    status=$?
}

# Or list the steps here, each with its own size: step --ntasks=1 ./mesh input.txt
for line in "$@"; do
    step bash -c "$line"
done

hpcenergy summarize "$folder"/step-*.h5 --format json >"$folder/total.json"
hpcenergy summarize "$folder"/step-*.h5
exit "$status"
