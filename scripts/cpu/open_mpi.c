// Prints with Open MPI what `ranks timing-on-the-host` prints with anyaccel.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 7, MOST_CALLS = 200 };

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// With `output` the same as `input`, it reduces in place.
static double median(float *input, float *output, int bytes) {
    int calls = (16 << 20) / bytes;
    calls = calls < 1 ? 1 : calls > MOST_CALLS ? MOST_CALLS : calls;
    double times[ROUNDS + 1];
    for (int round = 0; round <= ROUNDS; round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int call = 0; call < calls; call++)
            MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, bytes / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        times[round] = (MPI_Wtime() - start) / calls * 1e6;
    }
    qsort(times + 1, ROUNDS, sizeof *times, ascending);
    return times[1 + ROUNDS / 2];
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int bytes = 1 << 12; bytes <= 1 << 26; bytes <<= 2) {
        float *data = aligned_alloc(4096, bytes), *apart = aligned_alloc(4096, bytes);
        if (!data || !apart) MPI_Abort(MPI_COMM_WORLD, 1);
        memset(data, 0, bytes);
        double in_place = median(data, data, bytes), out_of_place = median(data, apart, bytes);
        if (rank == 0) printf("time %d %.2f %.2f\n", bytes, in_place, out_of_place);
        free(data);
        free(apart);
    }
    return MPI_Finalize();
}
