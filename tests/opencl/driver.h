/* The test program stands between the plugin and the ICD loader, so that a test can see what the
 * plugin asks of the driver, and make the driver look like another one. */
#ifndef MOE_TEST_OPENCL_DRIVER_H
#define MOE_TEST_OPENCL_DRIVER_H

#include <moe/opencl.h>

#include <check.h>

/* Zero leaves the driver as it is. */
typedef struct disguise {
    cl_device_type type;
    size_t work_group_size, kernel_work_group_size;
    cl_ulong local_bytes;
    const char *version;
    bool no_devices;
    const char *source; /* built in place of the plugin's kernels */
} disguise;

extern disguise driver;
extern int sources_built;
extern char build_options[256];

/* Opening the backend fails with this status, and a message that holds these words. */
void expect_refusal(const char *spec, void *native, moe_status status, const char *words);

TCase *adoption_tests(void), *cache_tests(void), *opening_tests(void);

#endif
