#include "naive.h"

#include <math.h>

enum { MAX_WIDTH = 1024 };

static double dot(const double *a, const double *b, int64_t length) {
    double sum = 0;
    for (int64_t i = 0; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

static void score_token(naive *layer, int64_t token, double *p) {
    double *logits = layer->logits + token * layer->experts;
    double total = 0;
    for (int64_t e = 0; e < layer->experts; e++) {
        logits[e] = dot(layer->router + e * layer->hidden, layer->x + token * layer->hidden,
                        layer->hidden) +
                    (layer->router_bias ? layer->router_bias[e] : 0);
        total += exp(logits[e]);
    }
    for (int64_t e = 0; e < layer->experts; e++) {
        const double power = exp(logits[e]);
        const double scores[] = {[MOE_SOFTMAX] = power / total,
                                 [MOE_SIGMOID] = power / (1 + power),
                                 [MOE_SQRT_SOFTPLUS] = sqrt(log(1 + power))};
        p[e] = scores[layer->routing.score];
    }
}

void naive_choose(naive *layer) {
    double keys[MAX_WIDTH] = {0};
    for (int64_t token = 0; token < layer->tokens; token++) {
        score_token(layer, token, keys);
        for (int64_t e = 0; layer->bias && e < layer->experts; e++)
            keys[e] += layer->bias[e];
        for (int64_t e = 0; e < layer->experts; e++) {
            int64_t better = 0;
            for (int64_t other = 0; other < layer->experts; other++)
                better += keys[other] > keys[e];
            if (better < layer->routing.top_k)
                layer->ids[token * layer->routing.top_k + better] = (double)e;
        }
    }
}

static void weigh_token(naive *layer, int64_t token) {
    const moe_routing *routing = &layer->routing;
    const double *ids = layer->ids + token * routing->top_k;
    double p[MAX_WIDTH] = {0};
    score_token(layer, token, p);
    double sum = 0;
    for (int k = 0; k < routing->top_k; k++)
        sum += p[(int)ids[k]];
    for (int k = 0; k < routing->top_k; k++)
        layer->weights[token * routing->top_k + k] = p[(int)ids[k]] /
                                                     (routing->renormalize ? sum : 1) *
                                                     (routing->scale != 0 ? routing->scale : 1);
}

static double function(const moe_activation *activation, double x) {
    switch (activation->function) {
    case MOE_SILU:
        return x / (1 + exp(-x * (activation->alpha != 0 ? activation->alpha : 1)));
    case MOE_GELU:
        return 0.5 * x * (1 + erf(x * M_SQRT1_2));
    case MOE_GELU_TANH:
        return 0.5 * x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * pow(x, 3))));
    default:
        return pow(fmax(x, 0), activation->function == MOE_RELU2 ? 2 : 1);
    }
}

static double activation_at(const naive *layer, const double *h, int64_t i) {
    const moe_activation *activation = &layer->activation;
    if (activation->gate_layout == MOE_GATE_NONE)
        return function(activation, h[i]);
    const bool interleaved = activation->gate_layout == MOE_GATE_INTERLEAVED;
    const double limit = activation->limit != 0 ? activation->limit : INFINITY;
    const double gate = fmin(h[interleaved ? 2 * i : i], limit);
    const double up = fmax(-limit, fmin(h[interleaved ? 2 * i + 1 : layer->width + i], limit));
    return function(activation, gate) * (up + activation->beta);
}

static void add_slot(naive *layer, int64_t token, int64_t expert, double weight) {
    const int64_t hidden = layer->hidden;
    const int64_t width = layer->width;
    const int64_t h_width = layer->activation.gate_layout == MOE_GATE_NONE ? width : 2 * width;
    double h[MAX_WIDTH] = {0};
    double a[MAX_WIDTH] = {0};
    for (int64_t i = 0; i < h_width; i++)
        h[i] = dot(layer->w1 + (expert * h_width + i) * hidden, layer->x + token * hidden, hidden) +
               (layer->b1 ? layer->b1[expert * h_width + i] : 0);
    for (int64_t i = 0; i < width; i++)
        a[i] = activation_at(layer, h, i);
    for (int64_t i = 0; i < hidden; i++)
        layer->out[token * hidden + i] +=
            weight * (dot(layer->w2 + (expert * hidden + i) * width, a, width) +
                      (layer->b2 ? layer->b2[expert * hidden + i] : 0));
}

double naive_loss(naive *layer) {
    for (int64_t token = 0; layer->router && token < layer->tokens; token++)
        weigh_token(layer, token);
    for (int64_t i = 0; i < layer->tokens * layer->hidden; i++)
        layer->out[i] = 0;
    for (int64_t slot = 0; slot < layer->slots; slot++) {
        int64_t expert = (int64_t)layer->ids[slot];
        if (expert < 0 || expert == layer->experts)
            continue;
        if (layer->expert_map)
            expert = (int64_t)layer->expert_map[expert];
        const int64_t token = layer->token_of_slot ? (int64_t)layer->token_of_slot[slot]
                                                   : slot / layer->routing.top_k;
        if (expert >= 0)
            add_slot(layer, token, expert, layer->weights ? layer->weights[slot] : 1);
    }
    return dot(layer->out, layer->dout, layer->tokens * layer->hidden) +
           (layer->dlogits ? dot(layer->logits, layer->dlogits, layer->tokens * layer->experts)
                           : 0);
}

double naive_slope(naive *layer, double *parameter) {
    const double step = 1e-6;
    const double value = *parameter;
    *parameter = value + step;
    const double above = naive_loss(layer);
    *parameter = value - step;
    const double below = naive_loss(layer);
    *parameter = value;
    return (above - below) / (2 * step);
}
