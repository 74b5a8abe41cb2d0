/* The MoE layers of published models, as words of a case. */
#ifndef MOE_MODELS_H
#define MOE_MODELS_H

/* NULL, with a message that lists the models, if there is none of this name. */
const char *model_words(const char *name);

#endif
