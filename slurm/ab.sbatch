#!/bin/bash
#SBATCH --job-name=ab
#SBATCH --array=1-10
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
#SBATCH --time=01:00:00
# Beside other jobs, the share of the CPU and RAM is only an estimate.
#SBATCH --exclusive
#
# Two versions, A and B, repeated as a job array:
#     sbatch ab.sbatch ./solver-old ./solver-new input.txt         (two programs)
#     sbatch ab.sbatch ./solver --fuse 1 --versus ./solver --fuse 4    (two whole commands)
#     hpcenergy compare ab-JOBID
# Add your account, partition and modules. Set HPCENERGY_WORK to get MCI/kJ.
set -u
# At the time limit the shell must outlive hpcenergy, which still has the result to write.
stopped=
trap 'stopped=yes' TERM

a=("${1:?name program A}" "${@:3}")
b=("${2:?name program B}" "${@:3}")
for ((place = 2; place < $#; place++)); do
    if [[ ${!place} == --versus ]]; then
        a=("${@:1:place-1}")
        b=("${@:place+1}")
        break
    fi
done
folder="ab-$SLURM_ARRAY_JOB_ID"
mkdir -p "$folder"/{a,b,uncounted} || exit

# Nodes differ, so each task runs both. The second finds the node warm, so they take turns.
order=(a b)
((SLURM_ARRAY_TASK_ID % 2)) || order=(b a)

status=0
for side in "${order[@]}"; do
    result="$folder/uncounted/$side-$SLURM_ARRAY_TASK_ID.h5"
    command=("${a[@]}")
    [[ $side == a ]] || command=("${b[@]}")
    hpcenergy --quiet --label "$side" --output "$result" srun "${command[@]}"
    code=$?
    [[ -z $stopped ]] || exit 143
    # A run that failed early would pass for a frugal one.
    if ((code == 0)); then
        mv "$result" "$folder/$side/" || status=$?
    else
        status=$code
    fi
done
echo "When the whole array has ended: hpcenergy compare $folder/a $folder/b"
exit "$status"
