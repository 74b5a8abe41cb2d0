/* How work is divided. A launch is a number of independent units. On a GPU a work-group of LANES
 * work-items takes one unit, or else a team does: a power of two of lanes that the host fits to the
 * unit's size, so that small units share a work-group. On a vector device both are one work-item,
 * which loops over a long run of units and needs no barrier or local memory.
 *
 * The host defines LANES, which is 1 or 64, and the tile sizes of the products. */

#define INLINE static inline __attribute__((always_inline))
#define KERNEL(lanes) kernel __attribute__((reqd_work_group_size(lanes, 1, 1))) void

/* The first parameters of every kernel. */
#define LAUNCH long units, int log2_team_lanes, global uint *fault

INLINE long ceil_div(long count, long size) { return (count + size - 1) / size; }

/* The things below `count` that this lane of a team takes. */
#define EACH_IN(team, i, count) for (int i = team.lane; i < (count); i += team.lanes)

#if LANES == 1

#define LANE 0
#define SHARED private
#define EACH_UNIT(unit)                                                                            \
    for (long unit = units * get_group_id(0) / get_num_groups(0),                                  \
              end_of_run = units * (get_group_id(0) + 1) / get_num_groups(0);                      \
         unit < end_of_run; unit++)

typedef struct {
    int lanes, lane;
} Team;

#define TEAM(team) const Team team = {1, 0}
#define EACH_TEAM_UNIT(team, unit) EACH_UNIT(unit)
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
#define SHARED local
#define ONLY(name, value) for (long name = value, once = 1; once; once = 0)
#define EACH_UNIT(unit) ONLY(unit, get_group_id(0))

typedef struct {
    int lanes, lane;
    long unit;
    /* Two areas of LANES values. A reduction passes through one and then the other, so the next
     * reduction can begin without a third barrier. */
    local float4 *room;
} Team;

/* The teams of a work-group must all meet the same barriers. So those past the last unit follow
 * that unit, with lane numbers too high to take any of its work. */
INLINE Team join_team(long units, int log2_lanes, local float4 *room) {
    const int lanes = 1 << log2_lanes;
    const long unit = get_global_id(0) >> log2_lanes;
    const Team team = {lanes, unit < units ? (int)get_global_id(0) & (lanes - 1) : INT_MAX,
                       min(unit, units - 1), room};
    return team;
}

#define TEAM(team)                                                                                 \
    local float4 team##_room[2 * LANES];                                                           \
    const Team team = join_team(units, log2_team_lanes, team##_room)
#define EACH_TEAM_UNIT(team, name) ONLY(name, team.unit)
INLINE void team_sync(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

/* Folds the values of a team's lanes in a fixed order, and gives every lane the result. */
#define REDUCTION(name, type, fold)                                                                \
    INLINE type name(Team team, type value) {                                                      \
        local type *values = (local type *)team.room;                                              \
        local type *partials = (local type *)(team.room + LANES);                                  \
        const int first = LANE & -team.lanes, own = first | LANE % 8;                              \
        values[LANE] = value;                                                                      \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        type partial = values[own];                                                                \
        for (int i = 8; i < LANES; i += 8)                                                         \
            if (i < team.lanes)                                                                    \
                partial = fold(partial, values[own + i]);                                          \
        partials[LANE] = partial;                                                                  \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        type total = partials[first];                                                              \
        for (int i = 1; i < 8; i++)                                                                \
            if (i < team.lanes)                                                                    \
                total = fold(total, partials[first + i]);                                          \
        return total;                                                                              \
    }

/* Folds the carry and the values of the work-group's earlier lanes, then folds all values into the
 * carry. Folding in 0 must change nothing. */
#define SCAN(name, fold)                                                                           \
    INLINE long name(Team team, long value, long *carry) {                                         \
        local long *values = (local long *)team.room;                                              \
        local long *partials = (local long *)(team.room + LANES);                                  \
        values[LANE] = value;                                                                      \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        long near = 0, partial = 0, far = 0;                                                       \
        for (int i = 0; i < 8; i++) {                                                              \
            near = i == LANE % 8 ? partial : near;                                                 \
            partial = fold(partial, values[LANE / 8 * 8 + i]);                                     \
        }                                                                                          \
        partials[LANE] = partial;                                                                  \
        barrier(CLK_LOCAL_MEM_FENCE);                                                              \
        for (int i = 0; i < LANES / 8; i++) {                                                      \
            far = i == LANE / 8 ? *carry : far;                                                    \
            *carry = fold(*carry, partials[8 * i]);                                                \
        }                                                                                          \
        return fold(far, near);                                                                    \
    }

#endif

#define PLUS(a, b) ((a) + (b))
#define EITHER(a, b) ((a) | (b))

REDUCTION(team_sum, float, PLUS)
REDUCTION(team_sum4, float4, PLUS)
REDUCTION(team_largest, float, fmax)
REDUCTION(team_best2, ulong2, max)
REDUCTION(team_any, ulong, EITHER)
SCAN(sum_before, PLUS)
SCAN(largest_before, max)

INLINE float8 team_sum8(Team team, float8 values) {
    const float4 low = team_sum4(team, values.lo);
    return (float8)(low, team_sum4(team, values.hi));
}
