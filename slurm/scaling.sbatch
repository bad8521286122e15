#!/bin/bash
#SBATCH --job-name=scaling
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-task=1
#SBATCH --time=02:00:00
# Beside other jobs, the share of the CPU and RAM is only an estimate.
#SBATCH --exclusive
#
# Strong scaling: the same problem on 1, 2, 4 and more GPUs, a rank on each:
#     sbatch scaling.sbatch ./solver input.txt
# Add your account, partition and modules, and set --ntasks-per-node to a node's GPUs.
# Options for srun, such as --mpi=pmix, may come before the program.
# If time runs out, submit it again, and it resumes. Set HPCENERGY_WORK to get MCI/kJ.
set -u

# Some versions of Slurm set SLURM_NTASKS only for --ntasks.
most=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}
ranks=$most
for ((count = 1; count < most; count *= 2)); do
    ranks+=",$count"
done

# With exec, the study hears of the time limit itself, and stops cleanly.
exec hpcenergy study --ranks "$ranks" --repeats "${REPEATS:-5}" --output "${STUDY:-scaling}" \
    -- srun --gpus-per-task=1 "$@"
