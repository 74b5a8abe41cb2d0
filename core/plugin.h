/* Finds and loads plugins, always by absolute path: first in the folders of MOE_PLUGIN_PATH, then
 * in moe/ beside this library. */
#ifndef MOE_CORE_PLUGIN_H
#define MOE_CORE_PLUGIN_H

#include <limits.h>
#include <moe/moe.h>

enum { PLUGIN_NAME_SIZE = 64 };

typedef struct plugin {
    void (*entry)(void); /* moe_<kind>_v1, to be cast to its real type */
    char path[PATH_MAX];
} plugin;

/* The length of the run of [a-z0-9_] that starts `text`. */
size_t plugin_name_length(const char *text);

/* Loads moe_<kind>_<name>.so, for good: drivers do not survive being unloaded. */
moe_status plugin_load(const char *kind, const char *name, plugin *loaded);

/* Calls `visit` with the name of each plugin of that kind. A name may come more than once. */
void plugin_list(const char *kind, void (*visit)(void *user, const char *name), void *user);

#endif
