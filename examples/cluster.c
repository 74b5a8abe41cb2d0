/* An expert on each rank of an MPI job: mpirun -n 3 cluster. Expert e multiplies by e + 1. Each
 * rank has one token, and sends it to its own expert and the next rank's, half and half. */
#include <moe/parallel.h>
#include <mpi.h>
#include <stdio.h>

static moe_device *device;

static void check(moe_status status) {
    if (status != MOE_OK) {
        (void)fprintf(stderr, "%s\n", moe_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static moe_mem on_device(const void *values, size_t bytes) {
    moe_mem mem;
    check(moe_alloc(device, bytes, &mem));
    check(moe_upload(device, NULL, mem, values, bytes));
    return mem;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm communicator = MPI_COMM_WORLD;
    moe_transport mpi;
    moe_cluster *cluster;
    check(moe_open(NULL, NULL, &device));
    check(moe_transport_open("mpi", &communicator, &mpi));
    check(moe_cluster_open(device, &mpi, NULL, &cluster));

    static int32_t placement[MOE_MAX_EXPERTS];
    for (int32_t expert = 0; expert < mpi.ranks; expert++)
        placement[expert] = expert;
    const int32_t ids[] = {mpi.rank, (mpi.rank + 1) % mpi.ranks};
    float x = 10, weights[] = {0.5F, 0.5F}, w1 = 1, w2 = (float)mpi.rank + 1, out = 0;
    const moe_parallel_args layer = {
        .size = sizeof layer,
        .experts = mpi.ranks,
        .placement = placement,
        .activation = {.function = MOE_RELU, .gate_layout = MOE_GATE_NONE},
        .x = moe_matrix(on_device(&x, sizeof x), MOE_F32, 1, 1),
        .ids = moe_matrix(on_device(ids, sizeof ids), MOE_I32, 1, 2),
        .weights = moe_matrix(on_device(weights, sizeof weights), MOE_F32, 1, 2),
        .params = {.w1 = moe_matrices(on_device(&w1, sizeof w1), MOE_F32, 1, 1, 1),
                   .w2 = moe_matrices(on_device(&w2, sizeof w2), MOE_F32, 1, 1, 1)},
        .out = moe_matrix(on_device(&out, sizeof out), MOE_F32, 1, 1),
    };
    check(moe_parallel_forward(cluster, &layer, NULL, NULL));
    check(moe_download(device, NULL, &out, layer.out.mem, sizeof out));
    printf("rank %d on %s: %g\n", mpi.rank, moe_describe(device).backend, out);

    moe_cluster_close(cluster);
    moe_transport_close(&mpi);
    MPI_Finalize();
}
