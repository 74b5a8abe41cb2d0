#include "kernels.h"

#include "expect.h"

#include <stdio.h>
#include <string.h>

enum { MAX_OPERANDS = 48, MAX_PINS = 256, STEPS_BYTES = 2048 };

/* An operand that has elements, with its buffer as it was before the call and after the first run.
 */
typedef struct operand {
    const char *name;
    moe_tensor tensor;
    bool written;
    buffer memory;
    unsigned char *before, *first;
} operand;

typedef struct kernel_use {
    const char *operation, *kernel;
    int calls;
} kernel_use;

static struct {
    const moe_op *op;
    operand operands[MAX_OPERANDS];
    int operand_count;
    int next_pin;
    const char *tried[MAX_PINS];
    int tried_count;
    char steps[STEPS_BYTES];
} trial;

static kernel_use uses[MAX_PINS];
static int use_count;
static char pins[MAX_PINS][64];
static int pins_found = 1;

static void add_pin(const char *name, size_t length) {
    REQUIRE(pins_found < MAX_PINS, "too many kernels");
    snprintf(pins[pins_found], sizeof *pins, "%.*s", (int)length, name);
    for (int pin = 0; pin < pins_found; pin++)
        if (strcmp(pins[pin], pins[pins_found]) == 0)
            return;
    pins_found++;
}

static void list_kernels(void) {
    for (uint32_t code = 1; code < MOE_OP_COUNT; code++) {
        const char *name;
        for (uint32_t index = 0; (name = moe_kernel_name(device, code, index)); index++) {
            add_pin(name, strlen(name));
            add_pin(name, strcspn(name, "."));
            REQUIRE(use_count < MAX_PINS, "too many kernels");
            if (strcmp(name, "recipe") != 0)
                uses[use_count++] = (kernel_use){moe_signature_of(code)->name, name, 0};
        }
    }
}

int pin_count(void) { return pins_found; }

const char *pin_at(int index) { return index > 0 ? pins[index] : NULL; }

const char *usable_pin(const moe_op *op, const char *pin) {
    const moe_exec exec = {.kernel = pin};
    moe_choice choice;
    return moe_query(device, op, &exec, &choice) == MOE_OK ? pin : NULL;
}

void reset_kernels(void) {
    if (use_count == 0)
        list_kernels();
    memset(&trial, 0, sizeof trial);
}

const char *current_pin(void) { return pin_at(trial.next_pin - 1); }

const char *current_kernels(void) { return trial.steps; }

void print_kernel_counts(void) {
    for (int i = 0; i < use_count; i++)
        printf("%7d calls  %-16s %s\n", uses[i].calls, uses[i].operation, uses[i].kernel);
}

static void describe_step(void *user, const char *operation, const char *kernel) {
    char *steps = user;
    const size_t used = strlen(steps);
    snprintf(steps + used, STEPS_BYTES - used, " %s=%s", operation, kernel);
}

static void count_step(void *user, const char *operation, const char *kernel) {
    (void)user;
    for (int i = 0; i < use_count; i++)
        if (strcmp(uses[i].operation, operation) == 0 && strcmp(uses[i].kernel, kernel) == 0)
            uses[i].calls++;
}

static moe_tensor tensor_at(const moe_op *op, const moe_operand *field) {
    return *(const moe_tensor *)((const char *)op + field->offset);
}

void upload_operands(const moe_op *op) {
    const moe_signature *signature = moe_signature_of(op->code);
    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_tensor tensor = tensor_at(op, &signature->operands[i]);
        if (moe_elements(&tensor) > 0)
            upload(tensor);
    }
}

static void begin_trial(const moe_op *op) {
    memset(&trial, 0, sizeof trial);
    trial.op = op;
    const moe_signature *signature = moe_signature_of(op->code);
    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_operand *field = &signature->operands[i];
        const moe_tensor tensor = tensor_at(op, field);
        if (moe_elements(&tensor) == 0)
            continue;
        const buffer memory = buffer_of(tensor);
        trial.operands[trial.operand_count++] = (operand){
            .name = field->name,
            .tensor = tensor,
            .written = moe_operand_written(op, field),
            .memory = memory,
            .before = memcpy(temporary(memory.bytes), memory.host, memory.bytes),
            .first = temporary(memory.bytes),
        };
    }
}

moe_exec exec_for(const moe_op *op, const char *kernel) {
    moe_exec exec = {.kernel = kernel};
    moe_choice choice;
    REQUIRE_OK(moe_query(device, op, &exec, &choice));
    exec.workspace = vector(MOE_U8, (int64_t)choice.workspace_bytes).mem;
    exec.workspace_bytes = choice.workspace_bytes;
    return exec;
}

/* Copies the new elements of an output over its old ones: nothing else may then differ. */
static void require_nothing_else_written(const operand *each) {
    unsigned char *allowed = each->first;
    memcpy(allowed, each->before, each->memory.bytes);
    for (const operand *output = trial.operands; output < trial.operands + trial.operand_count;
         output++) {
        if (!output->written || output->memory.host != each->memory.host)
            continue;
        const moe_tensor tensor = output->tensor;
        const int last = tensor.rank - 1;
        const int64_t run = tensor.stride[last] == 1 ? tensor.shape[last] : 1;
        for (int64_t at = 0; at < moe_elements(&tensor); at += run) {
            const size_t offset = byte_offset(tensor, at);
            memcpy(allowed + offset, each->memory.host + offset,
                   run * moe_dtype_bytes(tensor.dtype));
        }
    }
    REQUIRE(memcmp(allowed, each->memory.host, each->memory.bytes) == 0, "a stray write %s %s",
            each->written ? "beside" : "in or beside", each->name);
}

static void run_on_workspace(const moe_exec *exec, int pattern, moe_status expected) {
    const moe_tensor workspace = moe_vector(exec->workspace, MOE_U8, 1);
    if (exec->workspace_bytes > 0) {
        memset(buffer_of(workspace).host, pattern, buffer_of(workspace).bytes);
        upload(workspace);
    }
    for (const operand *each = trial.operands; each < trial.operands + trial.operand_count; each++)
        REQUIRE_OK(moe_upload(device, NULL, each->memory.device, each->before, each->memory.bytes));

    REQUIRE_OK(moe_run(device, trial.op, exec));
    const moe_status status = moe_sync(device, NULL);
    REQUIRE(status == expected, "%s", status == MOE_OK ? "no fault was raised" : moe_last_error());

    if (exec->workspace_bytes > 0) {
        download(workspace);
        const buffer memory = buffer_of(workspace);
        const size_t begin = exec->workspace.offset;
        for (size_t at = 0; at < memory.bytes; at++) {
            if (at == begin)
                at += exec->workspace_bytes;
            REQUIRE(memory.host[at] == pattern, "a stray write beside the workspace");
        }
    }
}

static void run_and_check(const char *kernel, moe_status expected) {
    static const int patterns[] = {0xff, 0x00, 0x7f};
    moe_exec exec = exec_for(trial.op, kernel);
    for (int run = 0; run < COUNT(patterns); run++) {
        exec.on_step = run == 0 ? count_step : NULL;
        run_on_workspace(&exec, patterns[run], expected);
        for (operand *each = trial.operands; each < trial.operands + trial.operand_count; each++) {
            download(each->tensor);
            if (run == 0) {
                require_nothing_else_written(each);
                memcpy(each->first, each->memory.host, each->memory.bytes);
            }
            REQUIRE(memcmp(each->first, each->memory.host, each->memory.bytes) == 0,
                    "%s changes with a workspace of 0x%02x", each->name, patterns[run]);
        }
    }
}

/* Whether this pin takes the call, and leads to steps that have not run yet. */
static bool chooses_new_steps(const char *kernel) {
    char steps[STEPS_BYTES] = "";
    const moe_exec exec = {.kernel = kernel, .on_step = describe_step, .user = steps};
    moe_choice choice;
    const moe_status status = moe_query(device, trial.op, &exec, &choice);
    if (status != MOE_OK && kernel)
        return false;
    REQUIRE_OK(status);
    for (int i = 0; i < trial.tried_count; i++)
        if (strcmp(trial.tried[i], steps) == 0)
            return false;
    trial.tried[trial.tried_count++] = memcpy(temporary(sizeof steps), steps, sizeof steps);
    memcpy(trial.steps, steps, sizeof steps);
    return true;
}

bool next_kernel(const moe_op *op, moe_status status) {
    if (trial.op != op)
        begin_trial(op);
    while (trial.next_pin < pins_found) {
        const char *kernel = pin_at(trial.next_pin++);
        if (chooses_new_steps(kernel)) {
            run_and_check(kernel, status);
            return true;
        }
    }
    trial.op = NULL;
    return false;
}

void run_best(const moe_op *op) {
    next_kernel(op, MOE_OK);
    trial.op = NULL;
}
