/* Turns generated cases into case files, for `moe run` on another machine. */
#ifndef HARNESS_RECORD_H
#define HARNESS_RECORD_H

#include "target.h"

/* Writes the call's inputs and the reference's answers into the folder. Does nothing for a case
 * that no kind of file can express. */
bool record_case(const char *folder, const char *line, const call *of, const char *inputs,
                 target *reference);

#endif
