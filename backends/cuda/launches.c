/* A launch costs the host over 3 microseconds, and a graph of many launches half of that. So the
 * launches of a call go as one graph. It is kept for the next call with the same kernels on that
 * stream, which only replaces the parameters that differ. */
#include "launches.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "portable/runtime.h"

/* Fewer launches do not make up for the microsecond that a graph costs the device. */
enum { FEWEST_IN_GRAPH = 3 };

enum { KEPT_GRAPHS = 64 };

#if CUDART_VERSION >= 13000
#define ADD_EDGES cudaGraphAddDependencies
#else
#define ADD_EDGES cudaGraphAddDependencies_v2
#endif

typedef struct graph {
    const gpu_device *device;
    unsigned long long stream; /* its id: launches of one graph wait for each other */
    int count;
    cudaGraph_t layout;
    cudaGraphExec_t runnable;
    cudaGraphNode_t nodes[MOST_LAUNCHES];
    cuda_launch launches[]; /* what the nodes now hold */
} graph;

static _Thread_local struct {
    int count;
    cuda_launch launches[MOST_LAUNCHES];
} held;

/* The latest used come first. A thread takes a graph out while it uses it. */
static graph *kept[KEPT_GRAPHS];
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- One launch ---- */

static size_t size_in_use(const cuda_launch *launch) {
    return offsetof(cuda_launch, params) + launch->param_bytes;
}

static struct cudaKernelNodeParams node_of(cuda_launch *launch, void *params[MOST_PARAMS]) {
    for (int i = 0; i < MOST_PARAMS; i++)
        params[i] = launch->params + launch->starts[i];
    return (struct cudaKernelNodeParams){
        .func = (void *)launch->kernel,
        .gridDim = {launch->grid[0], launch->grid[1], launch->grid[2]},
        .blockDim = {launch->block[0], launch->block[1], launch->block[2]},
        .sharedMemBytes = launch->shared_bytes,
        .kernelParams = params};
}

/* Whether kernels have await_earlier_kernels, so that each may start as the one before it ends. */
static bool overlaps(const gpu_device *device) { return device->code_version >= 90; }

static cudaLaunchAttribute cluster_of(const cuda_launch *launch) {
    return (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                 .val.clusterDim = {launch->cluster, 1, 1}};
}

static cudaError_t launch_alone(const gpu_device *device, cudaStream_t stream,
                                cuda_launch *launch) {
    void *params[MOST_PARAMS];
    const struct cudaKernelNodeParams node = node_of(launch, params);
    cudaLaunchAttribute options[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                      .val.programmaticStreamSerializationAllowed = 1},
                                     cluster_of(launch)};
    const cudaLaunchConfig_t config = {
        node.gridDim, node.blockDim, node.sharedMemBytes,
        stream,       options,       overlaps(device) + (launch->cluster > 1)};
    return cudaLaunchKernelExC(&config, node.func, params);
}

/* ---- Graphs ---- */

/* The driver keeps what a running graph needs until it ends. */
static void destroy(graph *old) {
    if (old && old->runnable)
        (void)cudaGraphExecDestroy(old->runnable);
    if (old && old->layout)
        (void)cudaGraphDestroy(old->layout);
    free(old);
}

static cudaError_t build(graph *made) {
    const cudaGraphEdgeData overlap = {.from_port = cudaGraphKernelNodePortProgrammatic,
                                       .type = cudaGraphDependencyTypeProgrammatic};
    gpu_call call = {.status = cudaGraphCreate(&made->layout, 0)};
    for (int i = 0; i < made->count; i++) {
        void *params[MOST_PARAMS];
        const struct cudaKernelNodeParams node = node_of(&made->launches[i], params);
        ATTEMPT(call, cudaGraphAddKernelNode(&made->nodes[i], made->layout, NULL, 0, &node));
        const cudaLaunchAttribute cluster = cluster_of(&made->launches[i]);
        if (made->launches[i].cluster > 1)
            ATTEMPT(call,
                    cudaGraphKernelNodeSetAttribute(made->nodes[i], cluster.id, &cluster.val));
        if (i > 0)
            ATTEMPT(call, ADD_EDGES(made->layout, &made->nodes[i - 1], &made->nodes[i],
                                    overlaps(made->device) ? &overlap : NULL, 1));
    }
    ATTEMPT(call, cudaGraphInstantiate(&made->runnable, made->layout, 0));
    return call.status;
}

static cudaError_t update(graph *used) {
    gpu_call call = {.status = cudaSuccess};
    for (int i = 0; i < used->count; i++) {
        const size_t bytes = size_in_use(&held.launches[i]);
        if (memcmp(&used->launches[i], &held.launches[i], bytes) == 0)
            continue;
        memcpy(&used->launches[i], &held.launches[i], bytes);
        void *params[MOST_PARAMS];
        const struct cudaKernelNodeParams node = node_of(&used->launches[i], params);
        ATTEMPT(call, cudaGraphExecKernelNodeSetParams(used->runnable, used->nodes[i], &node));
    }
    return call.status;
}

static bool fits_held(const graph *some, const gpu_device *device, unsigned long long stream) {
    bool fits = some->device == device && some->stream == stream && some->count == held.count;
    for (int i = 0; fits && i < held.count; i++)
        fits = some->launches[i].kernel == held.launches[i].kernel &&
               some->launches[i].cluster == held.launches[i].cluster;
    return fits;
}

static graph *take_kept(const gpu_device *device, unsigned long long stream) {
    graph *found = NULL;
    pthread_mutex_lock(&kept_lock);
    for (int i = 0; i < KEPT_GRAPHS && !found; i++) {
        if (kept[i] && fits_held(kept[i], device, stream)) {
            found = kept[i];
            kept[i] = NULL;
        }
    }
    pthread_mutex_unlock(&kept_lock);
    return found;
}

/* The others move down as far as the first gap, or the last one goes. */
static void keep(graph *moving) {
    pthread_mutex_lock(&kept_lock);
    for (int i = 0; i < KEPT_GRAPHS && moving; i++) {
        graph *next = kept[i];
        kept[i] = moving;
        moving = next;
    }
    pthread_mutex_unlock(&kept_lock);
    destroy(moving);
}

typedef struct destination {
    const gpu_device *device;
    cudaStream_t stream;
} destination;

static cudaError_t launch_as_graph(void *where) {
    const gpu_device *device = ((destination *)where)->device;
    cudaStream_t stream = ((destination *)where)->stream;
    unsigned long long id = 0;
    gpu_call call = {.status = cudaStreamGetId(stream, &id)};
    graph *used = take_kept(device, id);
    if (used) {
        ATTEMPT(call, update(used));
    } else {
        const size_t bytes = (size_t)held.count * sizeof(cuda_launch);
        used = calloc(1, sizeof *used + bytes);
        if (!used)
            return cudaErrorMemoryAllocation;
        *used = (graph){.device = device, .stream = id, .count = held.count};
        memcpy(used->launches, held.launches, bytes);
        ATTEMPT(call, build(used));
    }
    ATTEMPT(call, cudaGraphLaunch(used->runnable, stream));
    if (call.status == cudaSuccess)
        keep(used);
    else
        destroy(used);
    return call.status;
}

static cudaError_t drop_graphs_of(void *device) {
    pthread_mutex_lock(&kept_lock);
    for (int i = 0; i < KEPT_GRAPHS; i++) {
        if (kept[i] && kept[i]->device == device) {
            destroy(kept[i]);
            kept[i] = NULL;
        }
    }
    pthread_mutex_unlock(&kept_lock);
    return cudaSuccess;
}

/* ---- What the thread holds ---- */

/* A stream that is being captured takes no graph, and one that has a share of the device, in a
 * context of its own, would not keep a graph within that share. */
static bool takes_graphs(cudaStream_t stream) {
    enum cudaStreamCaptureStatus capture = cudaStreamCaptureStatusActive;
    return cudaStreamIsCapturing(stream, &capture) == cudaSuccess &&
           capture == cudaStreamCaptureStatusNone && cuda_is_current(stream);
}

static cudaError_t launch_held(const gpu_device *device, cudaStream_t stream) {
    gpu_call call = {.status = cudaSuccess};
    if (held.count >= FEWEST_IN_GRAPH && takes_graphs(stream))
        call.status = gpu_beside_captures(launch_as_graph, &(destination){device, stream});
    else
        for (int i = 0; i < held.count; i++)
            ATTEMPT(call, launch_alone(device, stream, &held.launches[i]));
    held.count = 0;
    return call.status;
}

cudaError_t cuda_hold(const gpu_device *device, cudaStream_t stream, cuda_launch **launch) {
    const cudaError_t status =
        held.count == MOST_LAUNCHES ? launch_held(device, stream) : cudaSuccess;
    if (status == cudaSuccess)
        *launch = &held.launches[held.count++];
    return status;
}

moe_status cuda_flush(void *device, void *stream, moe_error *error) {
    gpu_call call = gpu_enter(device);
    ATTEMPT(call, launch_held(device, stream));
    held.count = 0;
    return gpu_leave(call, "launch a kernel", error);
}

void cuda_close(void *device) {
    (void)gpu_beside_captures(drop_graphs_of, device);
    gpu_close(device);
}
