/* Makes cases from families. The choices in one pair of braces are dealt like cards, so n cases in
 * a row show all n of them, in an order of their own. */
#include "case.h"
#include "table.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MAX_BRACES = 256, MAX_ALTERNATIVES = 64 };

typedef struct dealer {
    const char *pattern;
    uint64_t seed;
    rng random;
    int64_t dealt[MAX_BRACES]; /* by each pair of braces, in the order in which they open */
} dealer;

void list_add(case_list *list, const char *line) {
    if ((list->count & (list->count - 1)) == 0) {
        char **more = allocate((size_t)larger(2 * list->count, 1), sizeof *more);
        for (int64_t i = 0; i < list->count; i++)
            more[i] = list->lines[i];
        free(list->lines);
        list->lines = more;
    }
    list->lines[list->count++] = duplicate(line);
}

void list_free(case_list *list) {
    for (int64_t i = 0; i < list->count; i++)
        free(list->lines[i]);
    free(list->lines);
    *list = (case_list){0};
}

/* The next "|" or "}" that is not inside further braces. */
static const char *alternative_end(const char *at) {
    for (int depth = 0; depth > 0 || (*at != '|' && *at != '}'); at++)
        depth += (*at == '{') - (*at == '}');
    return at;
}

static int64_t deal(dealer *cards, const char *brace, int64_t count) {
    int number = 0;
    for (const char *at = cards->pattern; at < brace; at++)
        number += *at == '{';
    const int64_t turn = cards->dealt[number]++;
    int32_t order[MAX_ALTERNATIVES] = {0};
    rng random = rng_for(cards->seed + (uint64_t)(turn / count * MAX_BRACES + number), "deal");
    rng_permutation(&random, order, count);
    return order[turn % count];
}

static bool expand_range(dealer *cards, const char *inside, text *line) {
    char *end = NULL;
    const int64_t low = strtoll(inside, &end, 10);
    if (end == inside || strncmp(end, "..", 2) != 0)
        return false;
    const int64_t high = strtoll(end + 2, &end, 10);
    const int64_t step = *end == '/' ? strtoll(end + 1, NULL, 10) : 1;
    append(line, "%" PRId64, low + step * rng_below(&cards->random, (high - low) / step + 1));
    return true;
}

/* Copies the pattern, entering one alternative of each pair of braces and leaving at its end. */
static void expand(dealer *cards, text *line) {
    for (const char *at = cards->pattern; *at; at++) {
        if (*at == '{') {
            const char *starts[MAX_ALTERNATIVES] = {at};
            int64_t count = 1;
            while (*alternative_end(starts[count - 1] + 1) == '|') {
                starts[count] = alternative_end(starts[count - 1] + 1);
                count++;
            }
            at = expand_range(cards, at + 1, line) ? alternative_end(at + 1)
                                                   : starts[deal(cards, at, count)];
        } else if (*at == '|' || *at == '}') {
            while (*at != '}')
                at = alternative_end(at + 1);
        } else if (*at != ' ' || line->chars[strlen(line->chars) - 1] != ' ') {
            append(line, "%c", *at);
        }
    }
}

static dealer dealer_for(const family *from, uint64_t seed) {
    rng random = rng_for(seed, from->pattern);
    return (dealer){.pattern = from->pattern, .seed = rng_bits(&random), .random = random};
}

/* Makes the family's next case, and adds it if its operation is wanted. */
static bool add_next(case_list *list, dealer *cards, uint32_t operations) {
    text line = {0};
    text name = {0};
    expand(cards, &line);
    append(&line, "%sseed=%" PRId64, line.chars[strlen(line.chars) - 1] == ' ' ? "" : " ",
           rng_below(&cards->random, 1000));
    append(&name, "%.*s", (int)strcspn(line.chars, " "), line.chars);
    const bool wanted = operations >> operation_named(name.chars) & 1;
    if (wanted)
        list_add(list, line.chars);
    return wanted;
}

void list_families(case_list *list, const family *families, uint32_t operations) {
    for (const family *each = families; each->cases; each++) {
        dealer cards = dealer_for(each, 0);
        for (int i = 0; i < each->cases; i++)
            (void)add_next(list, &cards, operations);
    }
}

void list_random(case_list *list, int64_t count, uint64_t seed, uint32_t operations) {
    for (rng rounds = rng_for(seed, "rounds"); count > 0;)
        for (const family *each = random_families; each->cases; each++) {
            dealer cards = dealer_for(each, rng_bits(&rounds));
            for (int i = 0; i < each->cases && count > 0; i++)
                count -= add_next(list, &cards, operations);
        }
}
