/* Verifies a call that is too large for the reference, on parts of it that stand alone. */
#ifndef HARNESS_SAMPLE_H
#define HARNESS_SAMPLE_H

#include "resident.h"

/* After one run: compares the maps in full, everything that belongs to a few tokens, and a few
 * columns of one expert's gradients. Fails with the first difference. */
bool verify_samples(const resident *on);

/* A hash of the outputs: all of a small one, and 16 MiB spread over a large one. */
bool digest_outputs(const resident *on, uint64_t *digest);

#endif
