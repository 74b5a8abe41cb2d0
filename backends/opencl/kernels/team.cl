/* How work is divided. A launch is a number of independent units, and a team takes one at a time.
 * On a GPU a team is a work-group of LANES work-items that takes a single unit. On a vector device
 * it is one work-item, which loops over a long run of units and needs no barrier or local memory.
 *
 * The host defines LANES, which is 1 or 64, and the tile sizes of the products. */

#define INLINE static inline __attribute__((always_inline))
#define KERNEL(lanes) kernel __attribute__((reqd_work_group_size(lanes, 1, 1))) void

/* The first parameters of every kernel. */
#define LAUNCH long units, global uint *fault

INLINE long ceil_div(long count, long size) { return (count + size - 1) / size; }

#if LANES == 1

#define LANE 0
#define EACH_UNIT(unit)                                                                            \
    for (long unit = units * get_group_id(0) / get_num_groups(0),                                  \
              end_of_run = units * (get_group_id(0) + 1) / get_num_groups(0);                      \
         unit < end_of_run; unit++)

typedef int Team;
#define TEAM(team) const Team team = 0
INLINE void team_sync(void) {}

#define REDUCTION(name, type, fold)                                                                \
    INLINE type name(Team team, type value) { return value; }

#define SCAN(name, fold)                                                                           \
    INLINE long name(Team team, long value, long *carry) {                                         \
        const long before = *carry;                                                                \
        *carry = fold(before, value);                                                              \
        return before;                                                                             \
    }

#else

#define LANE ((int)get_local_id(0))
#define EACH_UNIT(unit) for (long unit = get_group_id(0), once = 1; once; once = 0)

/* Two areas of LANES values. A reduction passes through one and then the other, so the next
 * reduction can begin without a third barrier. */
typedef local float4 *Team;
#define TEAM(team) local float4 team[2 * LANES]
INLINE void team_sync(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

/* Folds the lanes' values in a fixed order, and gives every lane the result. */
#define REDUCTION(name, type, fold)                                                                \
    INLINE type name(Team team, type value) {                                                      \
        local type *values = (local type *)team, *partials = (local type *)(team + LANES);         \
        values[LANE] = value;                                                                      \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        type partial = values[LANE % 8];                                                           \
        for (int i = 8; i < LANES; i += 8)                                                         \
            partial = fold(partial, values[LANE % 8 + i]);                                         \
        partials[LANE] = partial;                                                                  \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        type total = partials[0];                                                                  \
        for (int i = 1; i < 8; i++)                                                                \
            total = fold(total, partials[i]);                                                      \
        return total;                                                                              \
    }

/* Folds the carry and the values of earlier lanes, then folds all values into the carry. */
#define SCAN(name, fold)                                                                           \
    INLINE long name(Team team, long value, long *carry) {                                         \
        local long *values = (local long *)team;                                                   \
        values[LANE] = value;                                                                      \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        long before = 0, total = *carry;                                                           \
        for (int i = 0; i < LANES; i++) {                                                          \
            before = i == LANE ? total : before;                                                   \
            total = fold(total, values[i]);                                                        \
        }                                                                                          \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        *carry = total;                                                                            \
        return before;                                                                             \
    }

#endif

#define PLUS(a, b) ((a) + (b))
#define EITHER(a, b) ((a) | (b))

REDUCTION(team_sum, float, PLUS)
REDUCTION(team_sum4, float4, PLUS)
REDUCTION(team_largest, float, fmax)
REDUCTION(team_best, ulong, max)
REDUCTION(team_any, ulong, EITHER)
SCAN(sum_before, PLUS)
SCAN(largest_before, max)
