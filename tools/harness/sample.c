/* A sample is the same case with fewer tokens, and perhaps fewer columns. Its tensors are picked
 * out of the large call's, axis by axis, and the reference runs it as a call of its own. */
#include "sample.h"

#include "inputs.h"
#include "judge.h"

#include <stdlib.h>

enum { TOKEN_SAMPLES = 8, SAMPLED_COLUMNS = 2 };
/* Multiply-adds per token above which only half as many tokens are sampled. */
#define COSTLY_TOKEN 2e7

typedef struct sample {
    const resident *whole;
    call *part;
    /* Where each token, slot and row of the part lies in the whole; -1 for padding. */
    int32_t *tokens, *slots, *rows;
    int32_t token_count;
    int32_t expert;   /* whose gradients are compared, or -1 in a sample of one token */
    char narrow_axis; /* 'I' or 'H', of which only these columns are kept: */
    int64_t columns[SAMPLED_COLUMNS];
} sample;

static int64_t index_in_whole(const sample *pick, char axis, int64_t index) {
    const test_case *spec = &pick->whole->of->spec;
    const int64_t kept = pick->part->spec.width;
    if (axis == pick->narrow_axis)
        return pick->columns[index];
    if (axis == 'W' && pick->narrow_axis == 'I')
        return spec->activation.gate_layout == MOE_GATE_INTERLEAVED
                   ? 2 * pick->columns[index / 2] + index % 2
                   : index / kept * spec->width + pick->columns[index % kept];
    return axis == 'T'   ? pick->tokens[index]
           : axis == 'S' ? pick->slots[index]
           : axis == 'R' ? pick->rows[index]
                         : index;
}

static void pick_from_slab(const sample *pick, const operand *which, moe_tensor to,
                           moe_tensor from) {
    for (int64_t row = 0; row < rows_of(&to); row++)
        for (int64_t column = 0; column < columns_of(&to); column++)
            memcpy(element_at(&to, row, column),
                   element_at(&from, to.rank == 3 ? index_in_whole(pick, which->axes[1], row) : 0,
                              to.rank > 1 ? index_in_whole(pick, which->axes[to.rank - 1], column)
                                          : 0),
                   (size_t)moe_dtype_bytes(to.dtype));
}

static const operand *in_whole(const sample *pick, const operand *which) {
    return call_operand(pick->whole->of, which->info->name);
}

/* Fills an operand of the part from the whole: from its inputs, or from its results. */
static bool fetch(const sample *pick, const operand *which, char *image, bool result) {
    const resident *whole = pick->whole;
    const moe_tensor to = view(which, image);
    const moe_tensor device = resident_tensor(whole, in_whole(pick, which));
    moe_tensor host =
        result ? (moe_tensor){0} : whole->host[in_whole(pick, which) - whole->of->operands];
    moe_tensor all = {0};
    bool ok = true;
    if (!moe_present(&host) && to.rank < 3 && to.shape[0] * 8 > device.shape[0]) {
        ok = download_tensor(whole->device, device, &all);
        host = all;
    }
    for (int64_t i = 0; ok && i < to.shape[0]; i++) {
        const int64_t source = index_in_whole(pick, which->axes[0], i);
        if (source < 0 || (which->axes[0] == 'L' && pick->expert >= 0 && i != pick->expert))
            continue;
        moe_tensor one = {0};
        ok = moe_present(&host) || download_tensor(whole->device, part_of(device, source, 1), &one);
        pick_from_slab(pick, which, part_of(to, i, 1),
                       moe_present(&host) ? part_of(host, source, 1) : one);
        free(one.mem.handle);
    }
    free(all.mem.handle);
    return ok;
}

/* A gradient of a parameter is a sum over tokens; any other output belongs to one token. */
static bool sums_tokens(const operand *which) {
    return which->written && is_float(which->tensor.dtype) && strchr("LE", which->axes[0]);
}

static bool is_map(const operand *which) { return strncmp(which->info->name, "maps.", 5) == 0; }

static test_case narrowed_case(sample *pick) {
    const call *of = pick->whole->of;
    test_case spec = of->spec;
    spec.tokens = pick->token_count;
    spec.align = spec.capacity = 0;
    case_give(&spec, "slot_numbers", false);
    for (int32_t i = 0; spec.ragged && i < spec.tokens; i++) {
        const int32_t *range = &of->plan.slot_offsets[pick->tokens[i]];
        spec.routing.top_k = (int32_t)larger(spec.routing.top_k, range[1] - range[0]);
    }
    FOR_OPERANDS(each, of) {
        /* The router's gradients hang on every slot of every token, which only router_grad is
         * given. */
        const bool reachable = each->axes[0] == 'L' || spec.code == MOE_OP_ROUTER_GRAD;
        if (each->written &&
            (pick->expert < 0 ? sums_tokens(each) : !(sums_tokens(each) && reachable)))
            case_give(&spec, each->info->name, false);
    }
    if (pick->expert >= 0) {
        pick->narrow_axis = spec.code == MOE_OP_ROUTER_GRAD ? 'H' : 'I';
        int32_t *length = pick->narrow_axis == 'H' ? &spec.hidden : &spec.width;
        pick->columns[0] = *length / 3;
        pick->columns[1] = *length - 1;
        *length = (int32_t)smaller(*length, SAMPLED_COLUMNS);
    }
    return spec;
}

/* A sample of tokens reads the experts' weights where they lie, so its image needs no room for
 * them. */
static void leave_out_weights(call *part) {
    int64_t saved = 0;
    for (operand *each = part->operands; each < part->operands + part->operand_count; each++) {
        each->tensor.mem.offset -= (uint64_t)saved;
        saved +=
            each->tensor.rank == 3 ? extent_bytes(&each->tensor) / GUARD_BYTES * GUARD_BYTES : 0;
    }
    part->image_bytes -= saved;
}

/* Makes the part, which keeps the slots that have a row, or only those of one expert. */
static void make_part(sample *pick) {
    const call *of = pick->whole->of;
    const routing *plan = &of->plan;
    const test_case spec = narrowed_case(pick);
    const int64_t slots = (int64_t)spec.tokens * spec.routing.top_k;
    const bool one_expert = pick->expert >= 0 && spec.code != MOE_OP_ROUTER_GRAD;
    int32_t *ids = allocate((size_t)slots, sizeof *ids);
    int32_t *tokens = allocate((size_t)slots, sizeof *tokens);
    pick->slots = allocate((size_t)slots, sizeof *pick->slots);
    pick->rows = allocate((size_t)slots, sizeof *pick->rows);
    for (int64_t i = 0; i < slots; i++) {
        tokens[i] = (int32_t)(i / spec.routing.top_k);
        const int32_t *range = &plan->slot_offsets[pick->tokens[tokens[i]]];
        const int32_t slot = range[0] + (int32_t)(i % spec.routing.top_k);
        const int32_t row = slot < range[1] ? plan->row_of_slot[slot] : -1;
        const bool kept =
            one_expert ? row >= plan->offsets[pick->expert] && row < plan->offsets[pick->expert + 1]
                       : slot < range[1] && (row >= 0 || !of->spec.capacity);
        pick->slots[i] = slot < range[1] ? slot : -1;
        ids[i] = kept ? plan->ids[slot] : -1;
    }
    pick->part = call_create(&spec, ids, tokens);
    if (pick->expert < 0)
        leave_out_weights(pick->part);
    for (int64_t row = 0; row < slots; row++) {
        const int32_t slot = pick->part->plan.slot_of_row[row];
        pick->rows[row] = slot < 0 ? -1 : plan->row_of_slot[pick->slots[slot]];
    }
    free(ids);
    free(tokens);
}

static bool run_reference(const sample *pick, char *image) {
    const call *part = pick->part;
    moe_any_args args = call_args(part, moe_pointer(image));
    FOR_OPERANDS(each, part) {
        const moe_tensor tensor = view(each, image);
        if (!each->read)
            continue;
        if (tensor.rank == 3 && pick->expert < 0)
            *tensor_in(&args, each) =
                pick->whole->host[in_whole(pick, each) - pick->whole->of->operands];
        else if (routing_array(&part->plan, each->info))
            fill_operand(part, each, &tensor, (uint64_t)part->spec.seed);
        else if (!fetch(pick, each, image, false))
            return false;
    }
    return run_on_host(&args.op);
}

static bool judge_part(const sample *pick, const char *expected) {
    char *got = allocate((size_t)pick->part->image_bytes, 1);
    bool ok = true;
    FOR_OPERANDS(each, pick->part) {
        if (!ok || !each->written || is_map(each))
            continue;
        const moe_tensor to = view(each, got);
        const moe_tensor from = view(each, expected);
        copy_tensor(&to, &from); /* for the padding, which is not fetched */
        ok = fetch(pick, each, got, true) && judge_operand(pick->part, each, got, expected);
    }
    free(got);
    return ok;
}

enum outcome { PASSED, NEAR_TIE, FAILED };

static enum outcome verify_part(sample *pick) {
    make_part(pick);
    char *expected = allocate((size_t)pick->part->image_bytes, 1);
    enum outcome outcome =
        run_reference(pick, expected) && judge_part(pick, expected) ? PASSED : FAILED;
    bool tied = false;
    if (outcome == FAILED && call_routes(pick->part) &&
        find_near_ties(pick->part, expected, &tied) && tied)
        outcome = NEAR_TIE;
    if (outcome == FAILED && pick->expert < 0)
        fail("among the results of token %d, %s", pick->tokens[0], failure());
    else if (outcome == FAILED)
        fail("among the sampled gradients, %s", failure());
    free(expected);
    free(pick->slots);
    free(pick->rows);
    call_destroy(pick->part);
    return outcome;
}

static enum outcome verify_tokens(const resident *on, int32_t first, int32_t count) {
    sample pick = {on, .tokens = allocate((size_t)count, sizeof(int32_t)), .token_count = count,
                   .expert = -1};
    for (int32_t i = 0; i < count; i++)
        pick.tokens[i] = first + i;
    const enum outcome outcome = verify_part(&pick);
    free(pick.tokens);
    return outcome;
}

/* Takes the last expert that has rows: its addresses are the highest. */
static enum outcome verify_gradients(const resident *on) {
    const test_case *spec = &on->of->spec;
    const routing *plan = &on->of->plan;
    sample pick = {on, .tokens = allocate((size_t)spec->tokens, sizeof(int32_t)),
                   .expert = spec->local_experts - 1};
    while (pick.expert > 0 && plan->counts[pick.expert] == 0)
        pick.expert--;
    if (spec->code == MOE_OP_ROUTER_GRAD)
        for (; pick.token_count < spec->tokens; pick.token_count++)
            pick.tokens[pick.token_count] = pick.token_count;
    else
        for (int32_t row = plan->offsets[pick.expert], last = -1;
             row < plan->offsets[pick.expert + 1]; row++)
            if (plan->token_of_row[row] > last)
                last = pick.tokens[pick.token_count++] = plan->token_of_row[row];
    const enum outcome outcome = verify_part(&pick);
    free(pick.tokens);
    return outcome;
}

static bool verify_maps(const resident *on) {
    bool ok = true;
    FOR_OPERANDS(each, on->of) {
        if (!ok || !each->written || !is_map(each))
            continue;
        const int32_t *expected = routing_array(&on->of->plan, each->info);
        moe_tensor copy;
        ok = download_tensor(on->device, resident_tensor(on, each), &copy);
        const int32_t *got = copy.mem.handle;
        for (int32_t i = 0; ok && i < moe_elements(&copy); i++)
            ok = got[i] == expected[i] || fail("element %d of %s is %d, expected %d", i,
                                               each->info->name, got[i], expected[i]);
        free(copy.mem.handle);
    }
    return ok;
}

/* Indices that depend on other tokens cannot be sampled, so the reference repeats the whole call.
 * It starts from the device's results, as a call may leave some elements as they were. */
static bool verify_indices(const resident *on) {
    const call *of = on->of;
    char *got = allocate((size_t)of->image_bytes, 1);
    bool ok = true;
    FOR_OPERANDS(each, of)
        ok = ok && succeeded(moe_download(on->device, NULL, moe_address(view(each, got).mem),
                                          resident_tensor(on, each).mem,
                                          (uint64_t)extent_bytes(&each->tensor)));
    char *expected = memcpy(allocate((size_t)of->image_bytes, 1), got, (size_t)of->image_bytes);
    const moe_any_args args = call_args(of, moe_pointer(expected));
    ok = ok && run_on_host(&args.op);
    FOR_OPERANDS(each, of)
        if (each->written && !is_float(each->tensor.dtype) && !is_named(each, "ids"))
            ok = ok && judge_operand(of, each, got, expected);
    free(got);
    free(expected);
    return ok;
}

bool verify_samples(const resident *on) {
    const test_case *spec = &on->of->spec;
    if (spec->code == MOE_OP_PLAN || spec->code == MOE_OP_PLAN_CHUNKS ||
        spec->code == MOE_OP_PLAN_SORTED)
        return verify_indices(on);
    if (!verify_maps(on) || (case_has(spec, "slot_numbers") && !verify_indices(on)))
        return false;

    bool per_token = false;
    bool gradients = false;
    FOR_OPERANDS(each, on->of) {
        per_token |= each->written && !sums_tokens(each) && !is_map(each);
        gradients |=
            sums_tokens(each) && (each->axes[0] == 'L' || spec->code == MOE_OP_ROUTER_GRAD);
    }
    const bool costly = 3.0 * spec->routing.top_k * spec->hidden * spec->width > COSTLY_TOKEN;
    const int count = per_token ? (int)smaller(spec->tokens, TOKEN_SAMPLES / (costly ? 2 : 1)) : 0;
    text message = {0};
    int ties = 0;
#pragma omp parallel for schedule(dynamic) reduction(+ : ties)
    for (int i = gradients ? -1 : 0; i < count; i++) {
        const int32_t token = (int32_t)((int64_t)i * (spec->tokens - 1) / larger(count - 1, 1));
        const enum outcome outcome = i < 0 ? verify_gradients(on) : verify_tokens(on, token, 1);
        ties += outcome == NEAR_TIE;
#pragma omp critical(sample)
        if (outcome == FAILED && !message.chars[0])
            append(&message, "%s", failure());
    }
    if (ties > 0 && ties == count)
        return fail(
            "every sampled token differs, and has a near-tie among its logits; try another seed");
    return !message.chars[0] || fail("%s", message.chars);
}

bool digest_outputs(const resident *on, uint64_t *digest) {
    enum { SLICES = 64, SLICE_BYTES = 1 << 18 };
    uint64_t *words = allocate(SLICE_BYTES, 1);
    rng hash = {0};
    bool ok = true;
    FOR_OPERANDS(each, on->of) {
        const moe_tensor tensor = resident_tensor(on, each);
        const int64_t bytes = each->written ? extent_bytes(&tensor) : 0;
        for (int64_t at = 0; ok && at < bytes; at += larger(bytes / SLICES, SLICE_BYTES)) {
            const int64_t length = smaller(SLICE_BYTES, bytes - at);
            const moe_mem from = {tensor.mem.handle, tensor.mem.offset + (uint64_t)at};
            ok = succeeded(moe_download(on->device, NULL, words, from, (uint64_t)length));
            for (int64_t i = 0; i * 8 < length; i++)
                hash.state = rng_bits(&hash) ^ words[i];
        }
    }
    free(words);
    *digest = hash.state;
    return ok;
}
