/* With three processors, small cases already make a block take several turns. Most of AMD's
 * hardware has 64 KB of shared memory. */
#include "driver.h"

const gpuDeviceProp standin_devices[] = {
    {"CPU stand-in for a GPU", STANDIN_MEMORY, 3, 0, 0, 64 << 10}, {0}};
