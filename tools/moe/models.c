#include "models.h"

#include "harness/support.h"

#include <strings.h>

static const struct {
    const char *name, *words;
} models[] = {
    {"mixtral", "H=4096 I=14336 E=8 K=2 renormalize=1"},
    {"qwen3", "H=2048 I=768 E=128 K=8 renormalize=1"},
    {"qwen3-next", "H=2048 I=512 E=512 K=10 renormalize=1"},
    {"granite", "H=1536 I=512 E=40 K=8 renormalize=1"},
    {"olmoe", "H=2048 I=1024 E=64 K=8 renormalize=0"},
    {"deepseek-v2", "H=5120 I=1536 E=160 K=6 renormalize=0 groups=8 keep_groups=3 scale=16"},
    {"deepseek-v3", "H=7168 I=2048 E=256 K=8 score=sigmoid renormalize=1 groups=8 keep_groups=4 "
                    "group_score=top2 scale=2.5 +bias"},
    {"deepseek-v4-flash",
     "H=4096 I=2048 E=256 K=6 score=sqrt_softplus renormalize=1 scale=1.5 limit=10 +bias"},
    {"gpt-oss", "H=2880 I=2880 E=32 K=4 renormalize=1 alpha=1.702 beta=1 limit=7 transposed=1 "
                "gate_layout=interleaved +b1 +b2 +router_bias +drouter_bias"},
    {"nemotron-3-nano",
     "H=2688 I=1856 E=128 K=6 score=sigmoid renormalize=1 scale=2.5 gate_layout=none "
     "activation=relu2 +bias"},
    {"gemma-4", "H=2816 I=704 E=128 K=8 renormalize=1 activation=gelu_tanh"},
};

const char *model_words(const char *name) {
    text known = {0};
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        if (strcasecmp(name, models[i].name) == 0)
            return models[i].words;
        append(&known, " %s", models[i].name);
    }
    fail("unknown model '%s'; there are%s", name, known.chars);
    return NULL;
}
