#!/bin/bash
#SBATCH --job-name=scaling-cpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=02:00:00
# Beside other jobs, the share of the CPU and RAM is only an estimate.
#SBATCH --exclusive
#
# Strong scaling on CPU nodes: the same problem on 1, 2, 4 and more ranks, a core for each:
#     sbatch scaling-cpu.sbatch ./solver input.txt
#     sbatch --input=si.in scaling-cpu.sbatch pw.x        (a program that reads its stdin)
# Add your account, partition and modules, and set --ntasks-per-node to a node's cores.
# For threads, raise --cpus-per-task. To choose the sizes, set RANKS, as in RANKS=64,128,256.
# Options for srun, such as --mpi=pmix, may come before the program.
# If time runs out, submit it again, and it resumes. Set HPCENERGY_WORK to get MCI/kJ.
set -u
threads=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=$threads

# Some versions of Slurm set SLURM_NTASKS only for --ntasks.
most=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}
ranks=$most
for ((count = 1; count < most; count *= 2)); do
    ranks+=",$count"
done

# With exec, the study hears of the time limit itself, and stops cleanly.
exec hpcenergy study --ranks "${RANKS:-$ranks}" --repeats "${REPEATS:-5}" --output "${STUDY:-scaling}" \
    -- srun --cpus-per-task="$threads" "$@"
