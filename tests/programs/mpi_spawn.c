/* Spawns two workers from the last rank. The other ranks' arguments mean nothing, and must not be read. */
#include <hpcenergy.h>
#include <mpi.h>
#include <stdio.h>

int main(int count, char **words)
{
    MPI_Comm other;
    int rank, size;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_parent(&other);
    if (other == MPI_COMM_NULL) {
        char *given[] = {"a b", NULL};
        int is_root = rank == size - 1;
        MPI_Comm_spawn(is_root ? words[0] : (char *)1, is_root ? given : (char **)1, 2, MPI_INFO_NULL, size - 1,
                       MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
    } else {
        hpcenergy_push("spawned");
        if (rank == 0)
            printf("worker of %d got %s\n", size, words[1]);
        hpcenergy_pop();
    }
    MPI_Barrier(other);
    return MPI_Finalize();
}
