/* A libFuzzer target: reads any bytes as a case file and, if they are one, runs and judges it. */
#include "harness/case_file.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static moe_device *device;
    FILE *stream = fmemopen((void *)bytes, size, "rb");
    if (!stream || (!device && moe_open("cpu", NULL, &device) != MOE_OK))
        abort();
    case_file file = {0};
    tensor_set results = {0};
    file_verdict verdict;
    if (case_file_read(stream, size, &file) && case_file_run(&file, device, &results))
        (void)case_file_judge(&file, &results, &verdict);
    set_free(&results);
    case_file_free(&file);
    (void)fclose(stream);
    return 0;
}
