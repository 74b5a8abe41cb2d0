/* Streams, events, threads, and opening a device many times. */
#include "toy.h"

#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <string.h>

enum { TOKENS = 6, EXPERTS = 4, THREADS = 4, ROUNDS = 25 };

static const form shape = {MOE_BF16, 64};

START_TEST(an_event_makes_a_stream_wait_for_input_written_late) {
    void *producer;
    void *consumer;
    REQUIRE_OK(moe_stream_create(device, &producer));
    REQUIRE_OK(moe_stream_create(device, &consumer));
    moe_experts_args first = toy_experts(shape, EXPERTS, FILL(matrix(MOE_I32, TOKENS, 1), 1));
    moe_experts_args second = toy_experts(shape, EXPERTS, FILL(matrix(MOE_I32, TOKENS, 1), 2));
    moe_experts_args delay = first;
    delay.out = like(first.out, shape.dtype);
    second.x = first.out;
    moe_exec first_exec = exec_for(&first.op, NULL);
    moe_exec second_exec = exec_for(&second.op, NULL);
    first_exec.stream = producer;
    second_exec.stream = consumer;
    upload_operands(&first.op);
    upload_operands(&second.op);

    void *start;
    void *written;
    REQUIRE_OK(moe_event_record(device, producer, &start));
    for (int round = 0; round < ROUNDS; round++)
        REQUIRE_OK(moe_experts(device, &delay, &first_exec));
    REQUIRE_OK(moe_experts(device, &first, &first_exec));
    REQUIRE_OK(moe_event_record(device, producer, &written));
    REQUIRE_OK(moe_event_await(device, consumer, written));
    REQUIRE_OK(moe_experts(device, &second, &second_exec));
    REQUIRE_OK(moe_sync(device, consumer));
    download(second.out);
    EXPECT(second.out, 12);

    double seconds = 0;
    REQUIRE_OK(moe_event_seconds(device, start, written, &seconds));
    REQUIRE(seconds > 0, "%g seconds", seconds);
    moe_event_destroy(device, start);
    moe_event_destroy(device, written);
    moe_stream_destroy(device, producer);
    moe_stream_destroy(device, consumer);
}
END_TEST

/* A backend may reuse what it launched before. Each call here has its own tensors, size and answer,
 * none is waited for, and there are more streams than the cuda backend keeps graphs. */
START_TEST(queued_calls_keep_their_own_arguments) {
    enum { STREAMS = 70, CALLS = 3 * STREAMS, MANY_TOKENS = 300 };
    static moe_experts_args calls[CALLS];
    static moe_exec execs[CALLS];
    void *streams[STREAMS];
    for (int i = 0; i < STREAMS; i++)
        REQUIRE_OK(moe_stream_create(device, &streams[i]));
    for (int i = 0; i < CALLS; i++) {
        const moe_tensor ids = FILL(matrix(MOE_I32, MANY_TOKENS + i % 5, 1), i % EXPERTS);
        calls[i] = toy_experts((form){MOE_BF16, 8}, EXPERTS, ids);
        execs[i] = exec_for(&calls[i].op, NULL);
        execs[i].stream = streams[i * STREAMS / CALLS];
        upload_operands(&calls[i].op);
    }
    for (int i = 0; i < CALLS; i++)
        REQUIRE_OK(moe_experts(device, &calls[i], &execs[i]));
    for (int i = 0; i < STREAMS; i++) {
        REQUIRE_OK(moe_sync(device, streams[i]));
        moe_stream_destroy(device, streams[i]);
    }
    for (int i = 0; i < CALLS; i++) {
        download(calls[i].out);
        EXPECT(calls[i].out, i % EXPERTS + 1);
    }
}
END_TEST

typedef struct worker {
    pthread_t thread;
    int number;
    moe_experts_args args;
    moe_exec exec;
    char failure[256];
} worker;

/* Every round has other ids, and expert e's answer e + 1 is the bf16 number with these bits. */
static const char *run_rounds(worker *self) {
    static const uint16_t answers[EXPERTS] = {0x3f80, 0x4000, 0x4040, 0x4080};
    void *stream = self->exec.stream;
    for (int round = 0; round < ROUNDS; round++) {
        int32_t ids[TOKENS];
        uint16_t out[TOKENS][64];
        for (int token = 0; token < TOKENS; token++)
            ids[token] = (token * self->number + round) % EXPERTS;
        if (moe_upload(device, stream, self->args.ids.mem, ids, sizeof ids) ||
            moe_experts(device, &self->args, &self->exec) ||
            moe_download(device, stream, out, self->args.out.mem, sizeof out))
            return moe_last_error();
        for (int token = 0; token < TOKENS; token++)
            for (int i = 0; i < COUNT(*out); i++)
                if (out[token][i] != answers[ids[token]])
                    return "a wrong answer";
    }
    return "";
}

static void *work(void *argument) {
    worker *self = argument;
    strncat(self->failure, run_rounds(self), sizeof self->failure - 1);
    return NULL;
}

START_TEST(threads_share_a_device) {
    worker workers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        worker *each = &workers[i];
        *each =
            (worker){.number = i, .args = toy_experts(shape, EXPERTS, matrix(MOE_I32, TOKENS, 1))};
        each->exec = exec_for(&each->args.op, NULL);
        upload_operands(&each->args.op);
        if (i >= 2) /* the first two share the default stream */
            REQUIRE_OK(moe_stream_create(device, &each->exec.stream));
    }
    for (int i = 0; i < THREADS; i++)
        ck_assert_int_eq(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        moe_stream_destroy(device, workers[i].exec.stream);
    }
    for (int i = 0; i < THREADS; i++)
        ck_assert_str_eq(workers[i].failure, "");
}
END_TEST

static void open_and_close(int times) {
    for (int i = 0; i < times; i++) {
        moe_device *other;
        moe_mem mem;
        void *stream;
        void *event;
        REQUIRE_OK(moe_open(NULL, NULL, &other));
        REQUIRE_OK(moe_alloc(other, 4096, &mem));
        REQUIRE_OK(moe_stream_create(other, &stream));
        REQUIRE_OK(moe_event_record(other, stream, &event));
        REQUIRE_OK(moe_sync(other, stream));
        moe_event_destroy(other, event);
        moe_stream_destroy(other, stream);
        moe_free(other, mem);
        moe_close(other);
    }
}

static int open_files(void) {
    DIR *folder = opendir("/proc/self/fd");
    REQUIRE(folder, "cannot list the open files");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int64_t heap_bytes(void) { return (int64_t)(mallinfo2().uordblks + mallinfo2().hblkhd); }

/* The first opens fill the caches of malloc and of the driver, whose tables may also grow in a step
 * later. The smallest leak, one malloc an open, would take 32 bytes each in every round. PoCL keeps
 * some of each program until its last context is gone, so the suite's own device closes for it. */
START_TEST(a_thousand_opens_leak_nothing) {
    enum { LEAK_ROUNDS = 10, OPENS = 100 };
    const bool alone = strcmp(moe_describe(device).backend, "opencl") == 0;
    if (alone)
        moe_close(device);
    open_and_close(20);
    const int files = open_files();
    int growing = 0;
    for (int round = 0; round < LEAK_ROUNDS; round++) {
        const int64_t heap = heap_bytes();
        open_and_close(OPENS);
        growing += heap_bytes() - heap >= 16L * OPENS;
    }
    const int files_left = open_files();
    if (alone)
        REQUIRE_OK(moe_open(NULL, NULL, &device));
    REQUIRE(growing < LEAK_ROUNDS / 2, "the heap grew in %d rounds", growing);
    ck_assert_int_eq(files_left, files);
}
END_TEST

Suite *streams_suite(void) {
    Suite *suite = suite_create("streams");
    add_test(suite, an_event_makes_a_stream_wait_for_input_written_late);
    add_test(suite, queued_calls_keep_their_own_arguments);
    add_test(suite, threads_share_a_device);
    add_tagged_test(suite, a_thousand_opens_leak_nothing, 1, "opens");
    return suite;
}
