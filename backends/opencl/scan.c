#include "launch.h"

enum {
    PART_STEP = 512,  /* what a work-group takes at a time */
    SHORT_ROW = 2048, /* one work-group is done with it in the time of a second launch */
    MOST_PARTS = 1024 /* each part adds up the totals of those before it */
};

static int32_t part_length(const moe_tensor *table) {
    const int64_t columns = table->shape[1];
    if (columns <= SHORT_ROW)
        return SHORT_ROW;
    return (int32_t)ceil_div(columns, (int64_t)PART_STEP * MOST_PARTS) * PART_STEP;
}

moe_tensor take_scan_totals(moe_mem *scratch, const moe_tensor *table) {
    return take_scratch(scratch, MOE_I64, table->shape[0],
                        ceil_div(table->shape[1], part_length(table)));
}

moe_status scan_rows(const moe_launch *launch, const moe_tensor *table, const moe_tensor *totals) {
    const int32_t length = part_length(table);
    opencl_call call = {
        "scan_totals", moe_elements(totals), {table, totals}, &length, sizeof length};
    const moe_status status = totals->shape[1] > 1 ? enqueue(launch, &call) : MOE_OK;
    call.kernel = "scan_parts";
    return status ? status : enqueue(launch, &call);
}
