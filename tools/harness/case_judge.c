/* Compares the results of a case file with its answers. */
#include "case_file.h"

#include <inttypes.h>
#include <math.h>

enum { RUN = 512 }; /* elements that are converted at once */

static bool judge_tensor(const case_file *file, const char *name, const moe_tensor *got,
                         const moe_tensor *expect, file_verdict *verdict) {
    text shapes[2] = {0};
    append_shape(&shapes[0], got);
    append_shape(&shapes[1], expect);
    if (!same(shapes[0].chars, shapes[1].chars))
        return fail("%s has shape %s, expected %s", name, shapes[0].chars, shapes[1].chars);

    if (got->dtype == expect->dtype &&
        memcmp(moe_address(got->mem), moe_address(expect->mem), (size_t)extent_bytes(got)) == 0)
        return true;

    double error = 0;
    double norm = 0;
    double largest = 0;
    int64_t worst = 0;
    const int64_t columns = columns_of(got);
    for (int64_t first = 0; first < moe_elements(got); first += RUN) {
        const int64_t count = smaller(moe_elements(got) - first, RUN);
        double values[RUN];
        double rights[RUN];
        load_values(got, first, count, values);
        load_values(expect, first, count, rights);
        for (int64_t i = 0; i < count; i++) {
            const double value = values[i];
            const double right = rights[i];
            norm += isfinite(right) ? right * right : 0;
            if (value == right || (isnan(value) && isnan(right)))
                continue;
            const double gap = isnan(value - right) ? INFINITY : fabs(value - right);
            error += gap * gap;
            if (gap > largest) {
                worst = first + i;
                largest = gap;
            }
        }
    }
    const bool exact = !is_float(got->dtype) || same(name, "rows") || same(name, "sorted_x") ||
                       same(name, "sorted_probs");
    const double relative = error > 0 ? sqrt(error / norm) : 0;
    verdict->worst_error = fmax(verdict->worst_error, relative);
    if (relative <= (exact ? 0 : file->tolerance))
        return true;
    return fail("%s has relative error %.3g, tolerance %g; row %" PRId64 " column %" PRId64
                " is %.9g, expected %.9g",
                name, relative, exact ? 0 : file->tolerance, worst / columns, worst % columns,
                load_value(got, worst / columns, worst % columns),
                load_value(expect, worst / columns, worst % columns));
}

bool case_file_judge(const case_file *file, const tensor_set *results, file_verdict *verdict) {
    *verdict = (file_verdict){0};
    for (size_t i = 0; i < file->tensors.count; i++) {
        const named_tensor *answer = &file->tensors.items[i];
        const char *name = answer_name(answer->name);
        if (!name)
            continue;
        const moe_tensor got = set_find(results, name);
        if (!moe_present(&got))
            return fail("there is an answer '%s', but the inputs give no %s", answer->name, name);
        verdict->compared++;
        if (!judge_tensor(file, name, &got, &answer->tensor, verdict))
            append(&verdict->mismatches, "%s%s", verdict->wrong++ ? "\n" : "", failure());
    }
    return true;
}
