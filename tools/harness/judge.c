#include "judge.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct comparison {
    const call *of;
    const operand *which;
    moe_tensor got, expected;
    double tolerance; /* 0 asks for equal bits */
    double typical_norm;
    int64_t first_owned, end_owned;
} comparison;

static bool is_routing(const operand *which) {
    return is_named(which, "logits") || is_named(which, "weights");
}

/* A primitive rounds once, so it is within a unit in the last place. A recipe also rounds what it
 * passes between its steps, and a fused kernel does not. */
static double tolerance_of(const call *of, const operand *which) {
    static const double unit[MOE_DTYPE_COUNT] = {
        [MOE_F32] = 3e-5, [MOE_F16] = 0x1p-10, [MOE_BF16] = 0x1p-7};
    const uint32_t code = of->spec.code;
    if (!is_float(which->tensor.dtype) ||
        (code == MOE_OP_GATHER && !case_has(&of->spec, "weights")))
        return 0;
    return !is_recipe(code) || is_routing(which) ? unit[which->tensor.dtype]
                                                 : 2.5 * unit[of->spec.dtype];
}

/* In these a zero is an empty sum, and so exact, and a NaN among the terms must come through. */
static bool is_plain_sum(uint32_t code) {
    return code >= MOE_OP_GATHER && code <= MOE_OP_MATMUL_WGRAD;
}

static bool is_defined(const comparison *task, int64_t row) {
    const test_case *spec = &task->of->spec;
    if (task->which->axes[0] != 'R' || (row >= task->first_owned && row < task->end_owned))
        return true;
    if (case_has(spec, "row_count") || (spec->code == MOE_OP_PLAN && spec->keep_unrouted))
        return false;
    if (spec->code == MOE_OP_MATMUL)
        return !spec->skip_unowned;
    return task->which->axes[1] != 'I' && task->which->axes[1] != 'W';
}

static bool of_empty_expert(const comparison *task, int64_t row) {
    if (task->which->axes[0] != 'L' || task->of->spec.bad || !case_has(&task->of->spec, "offsets"))
        return false;
    const int64_t expert = task->got.rank == 3 ? row / task->got.shape[1] : row;
    return task->of->plan.offsets[expert] == task->of->plan.offsets[expert + 1];
}

static double squared_norm(const moe_tensor *tensor, int64_t row) {
    double sum = 0;
    for (int64_t column = 0; column < columns_of(tensor); column++) {
        const double value = load_value(tensor, row, column);
        sum += isfinite(value) ? value * value : 0;
    }
    return sum;
}

/* Inputs are of unit scale, so a smaller result than this has come about by cancellation, and its
 * error still follows the size of its terms. In a recipe those terms are rounded values, and a
 * weight's gradient is a sum of I of them. */
static double smallest_norm(const comparison *task) {
    const test_case *spec = &task->of->spec;
    if (!is_recipe(spec->code) || is_routing(task->which))
        return 0.125;
    const bool per_slot = is_named(task->which, "dweights") || is_named(task->which, "dscale");
    return 0.5 * sqrt(per_slot ? spec->width : 1);
}

/* A row is judged against its own norm, but no less than this. */
static double typical_norm(const comparison *task) {
    double sum = 0;
    double count = 0;
    for (int64_t row = 0; row < rows_of(&task->expected); row++) {
        const double square = is_defined(task, row) ? squared_norm(&task->expected, row) : 0;
        sum += square;
        count += square > 0;
    }
    return fmax(sqrt(sum / fmax(count, 1)), smallest_norm(task));
}

static double difference(const comparison *task, int64_t row, int64_t column) {
    if (memcmp(element_at(&task->got, row, column), element_at(&task->expected, row, column),
               (size_t)moe_dtype_bytes(task->got.dtype)) == 0)
        return 0;
    if (task->tolerance == 0)
        return INFINITY;
    const uint32_t code = task->of->spec.code;
    const double got = load_value(&task->got, row, column);
    const double expected = load_value(&task->expected, row, column);
    if (isfinite(expected))
        return isfinite(got) ? fabs(got - expected) : INFINITY;
    const bool must_pass = is_plain_sum(code) || code == MOE_OP_ACT || code == MOE_OP_MATMUL_ACT;
    return must_pass && isfinite(got) ? INFINITY : 0;
}

/* The norm that a row's error may have. */
static double allowance(const comparison *task, int64_t row) {
    if (task->tolerance == 0 || of_empty_expert(task, row))
        return 0;
    const double norm = sqrt(squared_norm(&task->expected, row));
    const bool exact = norm == 0 && is_plain_sum(task->of->spec.code);
    return exact ? 0 : task->tolerance * fmax(norm, task->typical_norm);
}

static double row_error(const comparison *task, int64_t row) {
    double sum = 0;
    for (int64_t column = 0; column < columns_of(&task->got); column++) {
        const double error = difference(task, row, column);
        sum += error * error;
    }
    return sqrt(sum);
}

/* Appends "3 of 9 rows (0-1 7)". */
static void append_runs(text *to, const bool *marked, int64_t length, const char *noun) {
    enum { SHOWN = 6 };
    text runs = {0};
    int64_t count = 0;
    for (int64_t i = 0, run = 0; i < length; i++) {
        if (!marked[i])
            continue;
        const bool starts = i == 0 || !marked[i - 1];
        count++;
        run += starts;
        if (starts && run <= SHOWN + 1)
            append(&runs, run > SHOWN ? " ..." : " %" PRId64, i);
        if (!starts && run <= SHOWN && (i + 1 == length || !marked[i + 1]))
            append(&runs, "-%" PRId64, i);
    }
    append(to, "%" PRId64 " of %" PRId64 " %s (%s)", count, length, noun, runs.chars + 1);
}

static void append_element(text *to, const comparison *task, int64_t row, int64_t column) {
    const moe_tensor *got = &task->got;
    moe_tensor place = {.rank = got->rank, .shape = {row, column}};
    if (got->rank == 3)
        place =
            moe_matrices(got->mem, got->dtype, row / got->shape[1], row % got->shape[1], column);
    append(to, "%s", task->which->info->name);
    append_shape(to, &place);
    append(to, " is %.9g, expected %.9g", load_value(got, row, column),
           load_value(&task->expected, row, column));
    const int32_t *offsets = task->of->plan.offsets;
    if (task->which->axes[0] == 'R' && !call_routes(task->of))
        for (int32_t expert = 0; expert < task->of->spec.local_experts; expert++)
            if (row >= offsets[expert] && row < offsets[expert + 1])
                append(to, " (row %" PRId64 " of the %d of expert %d)", row - offsets[expert],
                       offsets[expert + 1] - offsets[expert], expert);
}

/* Names the first bad element, and then all rows and columns that hold one. */
static bool describe(const comparison *task, const bool *bad_rows) {
    const int64_t columns = columns_of(&task->got);
    bool *bad_columns = allocate((size_t)columns, sizeof *bad_columns);
    text message = {0};
    double worst = 0;
    for (int64_t row = 0; row < rows_of(&task->got); row++) {
        if (!bad_rows[row])
            continue;
        const double allowed = allowance(task, row);
        worst = fmax(worst, row_error(task, row) / allowed);
        for (int64_t column = 0; column < columns; column++) {
            if (difference(task, row, column) <= allowed / sqrt((double)columns))
                continue;
            if (!message.chars[0])
                append_element(&message, task, row, column);
            bad_columns[column] = true;
        }
    }
    append(&message, "; wrong in ");
    append_runs(&message, bad_rows, rows_of(&task->got), "rows");
    append(&message, " and ");
    append_runs(&message, bad_columns, columns, "columns");
    if (isfinite(worst))
        append(&message, ", by up to %.3g times the tolerance", worst);
    free(bad_columns);
    return fail("%s", message.chars);
}

/* drouter_bias has too few elements to show the size of its terms. drouter has the same terms,
 * times an x of unit scale. */
static double router_gradient_size(const comparison *task, const char *expected) {
    comparison other = *task;
    other.which = call_operand(task->of, "drouter");
    if (!other.which || !is_named(task->which, "drouter_bias"))
        return 0;
    other.expected = view(other.which, expected);
    return typical_norm(&other) / sqrt(task->of->spec.hidden);
}

static bool compare(const call *of, const operand *which, const char *got, const char *expected,
                    double tolerance) {
    comparison task = {
        of, which, view(which, got), view(which, expected), tolerance, .end_owned = INT64_MAX};
    const moe_tensor offsets = view(call_operand(of, "offsets"), expected);
    if (moe_present(&offsets)) {
        task.first_owned = (int64_t)load_value(&offsets, 0, 0);
        task.end_owned = (int64_t)load_value(&offsets, offsets.shape[0] - 1, 0);
    }
    const moe_tensor row_count = view(call_operand(of, "row_count"), expected);
    if (moe_present(&row_count))
        task.end_owned = (int64_t)load_value(&row_count, 0, 0);
    if (memcmp(moe_address(task.got.mem), moe_address(task.expected.mem),
               (size_t)extent_bytes(&task.got)) == 0)
        return true;
    if (tolerance > 0)
        task.typical_norm = fmax(typical_norm(&task), router_gradient_size(&task, expected));
    const int64_t rows = rows_of(&task.got);
    bool *bad_rows = allocate((size_t)rows, sizeof *bad_rows);
    for (int64_t row = 0; row < rows; row++) {
        const double error = is_defined(&task, row) ? row_error(&task, row) : 0;
        bad_rows[row] = error > 0 && error > allowance(&task, row);
    }
    const bool right = !memchr(bad_rows, true, (size_t)rows) || describe(&task, bad_rows);
    free(bad_rows);
    return right;
}

bool judge_operand(const call *of, const operand *which, const char *got, const char *expected) {
    return compare(of, which, got, expected, tolerance_of(of, which));
}

bool judge_outputs(const call *of, const char *got, const char *expected) {
    text all = {0};
    FOR_OPERANDS(each, of)
        if (each->written && !judge_operand(of, each, got, expected))
            append(&all, "%s%s", all.chars[0] ? "\n" : "", failure());
    return !all.chars[0] || fail("%s", all.chars);
}

bool judge_repeat(const call *of, const char *got, const char *earlier) {
    FOR_OPERANDS(each, of)
        if (each->written && !compare(of, each, got, earlier, 0))
            return fail("a second run, with other poison in outputs and workspace, differs: %s",
                        failure());
    return true;
}

bool judge_untouched(const call *of, const char *got, char *before) {
    FOR_OPERANDS(each, of) {
        const moe_tensor to = view(each, before);
        const moe_tensor from = view(each, got);
        if (each->written)
            copy_tensor(&to, &from);
    }
    if (memcmp(got, before, (size_t)of->image_bytes) == 0)
        return true;
    int64_t at = 0;
    while (got[at] == before[at])
        at++;
    const operand *nearest = of->operands;
    FOR_OPERANDS(each, of)
        if ((int64_t)each->tensor.mem.offset - GUARD_BYTES / 2 <= at)
            nearest = each;
    return fail("a write outside the outputs, at byte %" PRId64 " of %s %s, which spans %" PRId64
                " bytes",
                at - (int64_t)nearest->tensor.mem.offset, nearest->written ? "output" : "input",
                nearest->info->name, extent_bytes(&nearest->tensor));
}

bool has_defined_result(const call *of) {
    if (of->spec.bad && case_has(&of->spec, "ends"))
        return false;
    return of->spec.bad != BAD_ORDER || of->spec.code == MOE_OP_PLAN_CHUNKS;
}
