#include "threads.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { GUARD = 68, POISON = 0xff };

typedef struct letter {
    struct letter *next;
    uint64_t bytes;
    char data[];
} letter;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static letter *queues[MAX_RANKS][MAX_RANKS]; /* from, to */
static bool broken;
static job *running;
static moe_status (*task)(rank *self);

/* ---- The transport ---- */

static void send_letter(rank *self, const moe_message *message) {
    letter **end = &queues[self->number][message->peer];
    while (*end)
        end = &(*end)->next;
    *end = allocate(1, sizeof(letter) + message->bytes);
    (*end)->bytes = message->bytes;
    memcpy((*end)->data, message->data, message->bytes);
    self->bytes_carried += (int64_t)message->bytes;
}

static bool receive_letter(const rank *self, const moe_message *message) {
    letter **queue = &queues[message->peer][self->number];
    while (!*queue && !broken)
        pthread_cond_wait(&news, &lock);
    letter *first = *queue;
    if (!first || first->bytes != message->bytes || !first->bytes || message->peer == self->number)
        return false;
    memcpy(message->data, first->data, first->bytes);
    *queue = first->next;
    free(first);
    return true;
}

static moe_status exchange(void *state, const moe_exchange *messages, moe_error *error) {
    rank *self = state;
    bool ok = --self->exchanges_left != 0;
    pthread_mutex_lock(&lock);
    for (int32_t i = 0; ok && i < messages->send_count; i++)
        send_letter(self, &messages->sends[i]);
    pthread_cond_broadcast(&news);
    for (int32_t i = 0; ok && i < messages->receive_count; i++)
        ok = receive_letter(self, &messages->receives[i]);
    broken = broken || !ok;
    pthread_cond_broadcast(&news);
    pthread_mutex_unlock(&lock);
    if (!ok)
        (void)snprintf(error->message, sizeof error->message, "the connection broke");
    return ok ? MOE_OK : MOE_DEVICE_ERROR;
}

/* ---- The allocator ---- */

static moe_status take(void *user, uint64_t bytes, moe_mem *mem, moe_error *error) {
    rank *self = user;
    if (--self->takes_left == 0) {
        (void)snprintf(error->message, sizeof error->message, "the allocator is empty");
        return MOE_OUT_OF_MEMORY;
    }
    uint64_t *block = memset(allocate(bytes + 2 * GUARD, 1), POISON, bytes + 2 * GUARD);
    *block = bytes;
    *mem = (moe_mem){block, GUARD};
    self->blocks++;
    return MOE_OK;
}

static void give_back(void *user, moe_mem mem) {
    const unsigned char *past = (unsigned char *)moe_address(mem) + *(uint64_t *)mem.handle;
    for (int i = 0; i < GUARD; i++)
        if (past[i] != POISON)
            abort();
    ((rank *)user)->blocks--;
    free(mem.handle);
}

/* ---- The ranks ---- */

static void *run_rank(void *argument) {
    rank *self = argument;
    self->status = task(self);
    self->message = (text){0};
    append(&self->message, "%s", self->status == MOE_OK ? "" : moe_last_error());
    return NULL;
}

void job_run(job *all, moe_status (*work)(rank *self)) {
    pthread_t threads[MAX_RANKS];
    const int32_t count = all->count;
    running = all;
    task = work;
    for (int32_t i = 0; i < count; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, run_rank, &all->ranks[i]), 0);
    for (int32_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static moe_status join(rank *self) {
    const moe_allocator allocator = {self, take, give_back};
    const moe_transport transport = {.size = sizeof transport,
                                     .rank = self->number,
                                     .ranks = running->count,
                                     .backend = running->device_memory ? "cpu" : NULL,
                                     .state = self,
                                     .exchange = exchange};
    return moe_cluster_open(self->device, &transport, running->own_allocator ? &allocator : NULL,
                            &self->cluster);
}

void job_open(job *all) {
    broken = false;
    for (int32_t i = 0; i < all->count; i++) {
        all->ranks[i].number = i;
        ck_assert_int_eq(moe_open("cpu", NULL, &all->ranks[i].device), MOE_OK);
    }
    job_run(all, join);
    for (int32_t i = 0; i < all->count; i++)
        ck_assert_str_eq(all->ranks[i].message.chars, "");
}

void job_close(job *all) {
    for (int32_t from = 0; from < all->count; from++) {
        moe_cluster_close(all->ranks[from].cluster);
        moe_close(all->ranks[from].device);
        ck_assert_int_eq(all->ranks[from].blocks, 0);
        for (letter **queue = queues[from]; queue < queues[from] + MAX_RANKS; queue++) {
            ck_assert_msg(broken || !*queue, "a message of rank %d was never received", from);
            for (letter *first; (first = *queue); free(first))
                *queue = first->next;
        }
    }
}

moe_status train(rank *self) {
    moe_pass *pass = NULL;
    moe_status status = moe_parallel_forward(self->cluster, &self->args, NULL,
                                             moe_present(&self->grad.dout) ? &pass : NULL);
    self->traffic = moe_cluster_traffic(self->cluster);
    if (pass)
        status = moe_parallel_backward(self->cluster, &self->args, &self->grad, NULL, pass);
    moe_pass_free(pass);
    return status == MOE_OK ? moe_sync(self->device, NULL) : status;
}
