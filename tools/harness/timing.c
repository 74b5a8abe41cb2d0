/* Calls are timed in batches between two events, with the next batch always queued already. When
 * the host cannot launch as fast as the device runs, each batch queues up behind some ballast. */
#include "timing.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_BATCH = 48, MAX_SAMPLES = 4096, STEP_SAMPLES = 9, MAX_BALLAST = 200 };
enum { BALLAST_ROWS = 16384, BALLAST_COLUMNS = 2048 };
#define BATCH_SECONDS 1e-3
#define WARM_UP_SHARE 0.2

typedef struct timer {
    const resident *calls;
    int count, next;
    moe_device *device;
    moe_exec exec;
    int batch;
    moe_gather_args ballast; /* a large copy */
    moe_exec ballast_exec;
    int ballast_runs;
    bool ok;
} timer;

typedef struct interval {
    void *start, *end;
} interval;

static void *mark(timer *clock) {
    void *event = NULL;
    clock->ok = clock->ok && succeeded(moe_event_record(clock->device, NULL, &event));
    return event;
}

static double between(timer *clock, void *start, void *end) {
    double seconds = 0;
    clock->ok = clock->ok && succeeded(moe_event_seconds(clock->device, start, end, &seconds));
    return seconds;
}

static void forget(const timer *clock, void *event) {
    if (event)
        moe_event_destroy(clock->device, event);
}

static double finish(timer *clock, interval span) {
    const double seconds = between(clock, span.start, span.end);
    forget(clock, span.start);
    forget(clock, span.end);
    return seconds;
}

static void run_next(timer *clock, const moe_exec *exec) {
    clock->ok =
        clock->ok && succeeded(moe_run(clock->device, &clock->calls[clock->next].args.op, exec));
    clock->next = (clock->next + 1) % clock->count;
}

static void run_ballast(timer *clock, int runs) {
    for (int i = 0; i < runs; i++)
        clock->ok = clock->ok &&
                    succeeded(moe_run(clock->device, &clock->ballast.op, &clock->ballast_exec));
}

static interval run_batch(timer *clock) {
    run_ballast(clock, clock->ballast_runs);
    interval span = {mark(clock), NULL};
    for (int i = 0; i < clock->batch; i++)
        run_next(clock, &clock->exec);
    span.end = mark(clock);
    return span;
}

/* Prepares enough ballast to keep the device busy while the host spends `seconds` on launches. */
static void add_ballast(timer *clock, double seconds) {
    const moe_tensor rows = moe_matrix((moe_mem){0}, MOE_F32, BALLAST_ROWS, BALLAST_COLUMNS);
    const uint64_t bytes = (uint64_t)extent_bytes(&rows);
    moe_gather_args *copy = &clock->ballast;
    moe_choice choice = {0};
    *copy = (moe_gather_args){{sizeof *copy, MOE_OP_GATHER}, rows, .out = rows};
    clock->ok =
        clock->ok && succeeded(moe_query(clock->device, &copy->op, NULL, &choice)) &&
        succeeded(moe_alloc(clock->device, 2 * bytes + choice.workspace_bytes, &copy->src.mem));
    copy->out.mem = (moe_mem){copy->src.mem.handle, copy->src.mem.offset + bytes};
    clock->ballast_exec.workspace = (moe_mem){copy->out.mem.handle, copy->out.mem.offset + bytes};
    clock->ballast_exec.workspace_bytes = choice.workspace_bytes;
    run_ballast(clock, 1);
    interval span = {mark(clock), NULL};
    run_ballast(clock, 2);
    span.end = mark(clock);
    clock->ballast_runs = (int)fmin(ceil(2 * seconds / (finish(clock, span) / 2)), MAX_BALLAST);
}

/* Sizes the batch, and adds ballast if launching takes much of the time of running. */
static void calibrate(timer *clock) {
    double host = INFINITY;
    double device = INFINITY;
    for (int round = 0; round < 3 && clock->ok && (round == 0 || device < 10 * BATCH_SECONDS);
         round++) {
        const double started = seconds_now();
        const interval span = run_batch(clock);
        host = fmin(host, (seconds_now() - started) / clock->batch);
        device = fmin(device, finish(clock, span) / clock->batch);
        clock->batch = (int)fmin(ceil(BATCH_SECONDS / device), MAX_BATCH);
    }
    const bool has_queue = !same(moe_describe(clock->device).backend, "cpu");
    if (clock->ok && has_queue && host > device / 4 && host < BATCH_SECONDS)
        add_ballast(clock, host * clock->batch);
}

static int ascending(const void *left, const void *right) {
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

static double time_window(timer *clock, double window) {
    double *samples = allocate(MAX_SAMPLES, sizeof *samples);
    int count = 0;
    const double warm = seconds_now() + WARM_UP_SHARE * window;
    interval running = run_batch(clock);
    for (bool more = true; more;) {
        more = clock->ok && seconds_now() < warm + window && count + 1 < MAX_SAMPLES;
        const interval queued = more ? run_batch(clock) : (interval){0};
        samples[count] = finish(clock, running) / clock->batch;
        count += !more || seconds_now() >= warm;
        running = queued;
    }
    const double seconds = median(samples, count);
    free(samples);
    return seconds;
}

typedef struct step_marks {
    timer *clock;
    void *events[MAX_STEPS + 1];
    int count;
} step_marks;

static void mark_step(void *user, const char *operation, const char *kernel) {
    (void)operation;
    (void)kernel;
    step_marks *marks = user;
    if (marks->count <= MAX_STEPS)
        marks->events[marks->count++] = mark(marks->clock);
}

/* Each marked call follows a plain batch, which hides its launches. */
static void time_steps(timer *clock, double window, double seconds[MAX_STEPS]) {
    double samples[MAX_STEPS][STEP_SAMPLES] = {0};
    const double deadline = seconds_now() + window;
    int count = 0;
    do {
        step_marks marks = {.clock = clock};
        moe_exec exec = clock->exec;
        exec.on_step = mark_step;
        exec.user = &marks;
        const interval ahead = run_batch(clock);
        mark_step(&marks, NULL, NULL);
        run_next(clock, &exec);
        (void)finish(clock, ahead);
        for (int i = 1; i < marks.count; i++)
            samples[i - 1][count] = between(clock, marks.events[i - 1], marks.events[i]);
        for (int i = 0; i < marks.count; i++)
            forget(clock, marks.events[i]);
    } while (++count < STEP_SAMPLES && clock->ok && seconds_now() < deadline);
    for (int i = 0; i < MAX_STEPS; i++)
        seconds[i] = median(samples[i], count);
}

bool time_calls(const resident *calls, int count, const moe_exec *exec, double window,
                double *seconds, double step_seconds[MAX_STEPS]) {
    timer clock = {calls, count, .device = calls->device, .exec = *exec, .batch = 1, .ok = true};
    /* Each call runs once untimed, the last in calibrate. On a CPU that maps its outputs. */
    while (clock.next < count - 1)
        run_next(&clock, exec);
    calibrate(&clock);
    *seconds = time_window(&clock, window);
    if (step_seconds)
        time_steps(&clock, window, step_seconds);
    clock.ok = clock.ok && succeeded(moe_sync(clock.device, NULL));
    if (clock.ballast.src.mem.handle)
        moe_free(clock.device, clock.ballast.src.mem);
    return clock.ok;
}
