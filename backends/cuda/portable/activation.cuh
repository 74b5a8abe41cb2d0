/* The activation of one element and its gradient, for act, act_grad and the products' epilogues.
 *
 *     with_activation<FAST>(args.activation, [&](auto activation) {
 *         for (...) a[i] = activation.value(g[i], u[i]);
 *     });
 *
 * Without a gate, pass h as g and 1 as u. FAST is for results that round to 16 bits: it takes one
 * hardware tanh an element. */
#ifndef MOE_PORTABLE_ACTIVATION_CUH
#define MOE_PORTABLE_ACTIVATION_CUH

#include <math.h>
#include <moe/ops.h>

#include "platform.h"

/* A function's value and derivative. What a caller does not use is not computed. */
struct Point {
    float value, slope;
};

/* g * sigmoid(2z), given z and its derivative by g. */
template <bool FAST>
DEVICE Point gated_by_sigmoid(float g, float z, float dz) {
    if constexpr (FAST) {
        const float t = fast_tanh(z), half = 0.5f * g, value = fmaf(half, t, half);
        return {value, fmaf(value, fmaf(-dz, t, dz), fmaf(0.5f, t, 0.5f))};
    } else {
        const float tail = expf(-2.0f * fabsf(z)), large = fast_reciprocal(1.0f + tail);
        const float small = tail * large, sigmoid = z >= 0.0f ? large : small;
        return {g * sigmoid, fmaf(g * small * large, 2.0f * dz, sigmoid)};
    }
}

template <bool FAST>
struct Silu {
    float half_alpha;

    DEVICE explicit Silu(const moe_activation &options) : half_alpha(0.5f * options.alpha) {}
    DEVICE Point operator()(float g) const {
        return gated_by_sigmoid<FAST>(g, half_alpha * g, half_alpha);
    }
};

/* The normal distribution's tail past x >= 0, over exp(-x^2 / 2), to within 2e-7 of itself up to
 * 14, where the tail underflows. erfcf takes twice the instructions, and shares no exponential. */
DEVICE float tail_over_bell(float x) {
    constexpr float FIT[] = {0.035677176f, -0.157213479f, 0.206372038f, -0.0537012257f,
                             0.128571182f, 0.0999105275f, 0.120754443f, 0.119629264f};
    const float t = fast_reciprocal(fmaf(0.3f, x, 1.0f));
    float sum = 0.0f;
#pragma unroll
    for (const float term : FIT)
        sum = fmaf(sum, t, term);
    return sum * t;
}

/* Both forms. The tanh form has z = c1 g + c3 g^3. One more term fits the erf form to within 3e-5,
 * which serves as its fast version. */
template <bool FAST>
struct Gelu {
    bool erf_form;
    float c1, c3, c5;

    DEVICE explicit Gelu(const moe_activation &options)
        : erf_form(options.function == MOE_GELU), c1(erf_form ? 0.7975079f : 0.79788456f),
          c3(erf_form ? 0.03700565f : 0.035677408f), c5(erf_form ? -0.00035151679f : 0.0f) {}

    DEVICE Point operator()(float g) const {
        if (!FAST && erf_form) {
            constexpr float PEAK_DENSITY = 0.39894228f;
            const float bell = expf(-0.5f * g * g), tail = bell * tail_over_bell(fabsf(g));
            const float below = g < 0.0f ? tail : 1.0f - tail;
            return {g * below, fmaf(g * PEAK_DENSITY, bell, below)};
        }
        /* Past this the sigmoid is 0 or 1, and the polynomial would turn back or overflow. */
        const float square = fminf(g * g, FAST ? 50.0f : 400.0f);
        return gated_by_sigmoid<FAST>(g, g * fmaf(square, fmaf(square, c5, c3), c1),
                                      fmaf(square, fmaf(square, 5.0f * c5, 3.0f * c3), c1));
    }
};

/* relu and its square. */
struct Relu {
    bool squared;

    DEVICE explicit Relu(const moe_activation &options) : squared(options.function == MOE_RELU2) {}
    DEVICE Point operator()(float g) const {
        const float positive = max_or_nan(g, 0.0f);
        if (squared)
            return {positive * positive, 2.0f * positive};
        return {positive, g <= 0.0f ? 0.0f : 1.0f};
    }
};

struct ActivationGradient {
    float a, dg, du;
};

template <class Function>
struct Activation {
    Function function;
    float limit, beta;

    DEVICE explicit Activation(const moe_activation &options)
        : function(options), limit(options.gate_layout == MOE_GATE_NONE ? INFINITY : options.limit),
          beta(options.gate_layout == MOE_GATE_NONE ? 0.0f : options.beta) {}

    DEVICE float value(float g, float u) const { return gradient(g, u, 0.0f).a; }

    /* The value, and the gradients of g and u given that of the value. */
    DEVICE ActivationGradient gradient(float g, float u, float da) const {
        const Point f = function(min_or_nan(g, limit));
        const float up = max_or_nan(min_or_nan(u, limit), -limit) + beta;
        return {f.value * up, g > limit ? 0.0f : da * up * f.slope,
                fabsf(u) > limit ? 0.0f : da * f.value};
    }
};

/* Calls body(activation), so that loops inside it do not branch on the function. The body is
 * compiled three times. */
template <bool FAST, class Body>
DEVICE void with_activation(const moe_activation &options, Body &&body) {
    if (options.function == MOE_SILU)
        body(Activation<Silu<FAST>>(options));
    else if (options.function == MOE_GELU || options.function == MOE_GELU_TANH)
        body(Activation<Gelu<FAST>>(options));
    else
        body(Activation<Relu>(options));
}

#endif
