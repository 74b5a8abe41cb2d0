#include "command.h"
int bench_command(int argc, char **argv) {
    (void)argc;
    (void)argv;
    fail("bench is not built");
    return trouble();
}
