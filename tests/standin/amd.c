/* With three processors, small cases already make a block take several turns. Most of AMD's
 * hardware has 64 KB of shared memory. */
#include "driver.h"

const gpuDeviceProp standin_device = {.name = "CPU stand-in for a GPU",
                                      .totalGlobalMem = 1 << 30,
                                      .multiProcessorCount = 3,
                                      .sharedMemPerBlockOptin = 64 << 10};
