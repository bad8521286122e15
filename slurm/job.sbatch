#!/bin/bash
#SBATCH --job-name=energy
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
#SBATCH --time=00:30:00
# Beside other jobs, the share of the CPU and RAM is only an estimate.
#SBATCH --exclusive
#
# One job, and its energy at the end of its log:
#     sbatch job.sbatch ./solver input.txt
# Add your account, partition and modules. Set HPCENERGY_WORK to get MCI/kJ.
set -u
# At the time limit the shell must outlive hpcenergy, which still has the result to write.
trap : TERM

result="energy-$SLURM_JOB_ID.h5"
hpcenergy --quiet --output "$result" srun "$@"
status=$?
hpcenergy summarize "$result"
exit "$status"
