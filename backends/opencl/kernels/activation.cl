/* The experts' activations and their derivatives, a piece at a time. */

enum { SILU, GELU, GELU_TANH, RELU, RELU2 }; /* moe_function */
enum { CONCATENATED, INTERLEAVED, UNGATED }; /* moe_gate_layout */

typedef struct {
    int function, gate_layout;
    float alpha, beta, limit;
} Activation; /* moe_activation */

typedef struct {
    float8 value, slope;
} Point;

#define TWICE_SQRT_2_OVER_PI 1.5957691216f
#define ONE_OVER_SQRT_2_PI 0.3989422804f
#define GELU_CUBIC 0.044715f

INLINE Point evaluate(Activation activation, float8 x) {
    Point f;
    if (activation.function == RELU || activation.function == RELU2) {
        const float8 positive = x <= 0 ? (float8)0 : x;
        f.value = activation.function == RELU ? positive : positive * positive;
        f.slope = activation.function == RELU ? (x <= 0 ? (float8)0 : (float8)1) : 2 * positive;
        return f;
    }
    /* The others are x times a function that rises from 0 to 1. (1 + tanh(y)) / 2 is sigmoid(2y).
     */
    float8 rise, rise_slope;
    if (activation.function == GELU) {
        rise = 0.5f * erfc(x * -M_SQRT1_2_F);
        rise_slope = ONE_OVER_SQRT_2_PI * exp(-0.5f * x * x);
    } else {
        const float linear = activation.function == SILU ? activation.alpha : TWICE_SQRT_2_OVER_PI;
        const float8 cubic = activation.function == SILU ? 0 : linear * GELU_CUBIC * x * x;
        rise = 1 / (1 + exp(-x * (linear + cubic)));
        const float8 spread = rise * (1 - rise);
        rise_slope = spread == 0 ? spread : spread * (linear + 3 * cubic);
    }
    f.value = x * rise;
    f.slope = rise + x * rise_slope;
    return f;
}

/* The gates, or all of h if it has none. */
INLINE Tensor gates_of(Activation activation, Tensor h) {
    h.columns /= activation.gate_layout == CONCATENATED ? 2 : 1;
    return h;
}

/* The two pieces of h behind the piece of a at `column`: gates and then ups, or two of pairs. */
INLINE long2 columns_of_h(Activation activation, Tensor h, long column) {
    if (activation.gate_layout == INTERLEAVED)
        return (long2)(2 * column, 2 * column + PIECE);
    return (long2)(column,
                   column + (activation.gate_layout == UNGATED ? h.columns : h.columns / 2));
}

typedef struct {
    float8 value, by_gate, by_up;
} Activated;

INLINE Activated activate(Activation activation, Tensor h, int row, long column) {
    const long2 at = columns_of_h(activation, h, column);
    const Bits first = fetch(gates_of(activation, h), row, at.x), second = fetch(h, row, at.y);
    const float16 both = (float16)(widen(first, h.type), widen(second, h.type));
    const float8 gate = activation.gate_layout == INTERLEAVED ? both.even : both.lo;
    const float8 up = activation.gate_layout == INTERLEAVED ? both.odd : both.hi;

    const bool gated = activation.gate_layout != UNGATED;
    const float8 limit = gated ? activation.limit : INFINITY;
    const float8 factor = gated ? (up > limit    ? limit
                                   : up < -limit ? -limit
                                                 : up) +
                                      activation.beta
                                : 1;
    const Point f = evaluate(activation, gate > limit ? limit : gate);
    const Activated a = {f.value * factor, gate > limit ? (float8)0 : f.slope * factor,
                         fabs(up) > limit ? (float8)0 : f.value};
    return a;
}
