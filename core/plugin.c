#include "plugin.h"

#include "error.h"

#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SEARCH_PATH_SIZE = 4 * PATH_MAX };

size_t plugin_name_length(const char *text) {
    return strspn(text, "abcdefghijklmnopqrstuvwxyz0123456789_");
}

/* Writes the folders to search, with ":" between them. The loader's own record of this library's
 * folder is absolute, even if it was opened by a relative path and the process has moved since. */
static void search_path(char *folders) {
    static const char anchor = 0;
    char origin[PATH_MAX] = "";
    Dl_info info;
    void *library = NULL;
    if (dladdr1(&anchor, &info, &library, RTLD_DL_LINKMAP))
        dlinfo(library, RTLD_DI_ORIGIN, origin);
    const char *extra = secure_getenv("MOE_PLUGIN_PATH");
    (void)snprintf(folders, SEARCH_PATH_SIZE, "%.*s:%s/moe", 2 * PATH_MAX, extra ? extra : "",
                   origin);
}

static moe_status load_file(const char *kind, plugin *loaded) {
    void *library = dlopen(loaded->path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(MOE_UNAVAILABLE, "cannot load %s: %s", loaded->path, dlerror());
    char symbol[PLUGIN_NAME_SIZE];
    (void)snprintf(symbol, sizeof symbol, "moe_%s_v1", kind);
    *(void **)&loaded->entry = dlsym(library, symbol);
    if (loaded->entry)
        return MOE_OK;
    dlclose(library);
    return fail(MOE_UNAVAILABLE,
                "%s does not export %s: it is no libmoe plugin, or is for another ABI version",
                loaded->path, symbol);
}

moe_status plugin_load(const char *kind, const char *name, plugin *loaded) {
    const size_t length = plugin_name_length(name);
    if (length == 0 || length >= PLUGIN_NAME_SIZE || name[length])
        return fail(MOE_INVALID, "\"%s\" is no %s name: use a-z, 0-9 and _", name, kind);

    char folders[SEARCH_PATH_SIZE];
    char searched[sizeof(moe_error)] = "";
    char *rest = NULL;
    search_path(folders);
    for (char *folder = strtok_r(folders, ":", &rest); folder;
         folder = strtok_r(NULL, ":", &rest)) {
        if (folder[0] != '/')
            return fail(MOE_INVALID, "MOE_PLUGIN_PATH takes absolute folders, got \"%s\"", folder);
        (void)snprintf(loaded->path, sizeof loaded->path, "%s/moe_%s_%s.so", folder, kind, name);
        if (access(loaded->path, F_OK) == 0)
            return load_file(kind, loaded);
        append(searched, sizeof searched, "%s%s", searched[0] ? " or " : "", folder);
    }
    return fail(MOE_UNAVAILABLE, "there is no plugin moe_%s_%s.so in %s", kind, name, searched);
}

void plugin_list(const char *kind, void (*visit)(void *user, const char *name), void *user) {
    char prefix[PLUGIN_NAME_SIZE];
    const size_t prefix_length = (size_t)snprintf(prefix, sizeof prefix, "moe_%s_", kind);
    char folders[SEARCH_PATH_SIZE];
    char *rest = NULL;
    search_path(folders);
    for (char *folder = strtok_r(folders, ":", &rest); folder;
         folder = strtok_r(NULL, ":", &rest)) {
        struct dirent **files = NULL;
        const int count = folder[0] == '/' ? scandir(folder, &files, NULL, alphasort) : 0;
        for (int i = 0; i < count; i++) {
            if (strncmp(files[i]->d_name, prefix, prefix_length) == 0) {
                char *name = files[i]->d_name + prefix_length;
                const size_t length = plugin_name_length(name);
                if (length > 0 && strcmp(name + length, ".so") == 0) {
                    name[length] = '\0';
                    visit(user, name);
                }
            }
            free(files[i]);
        }
        free(files);
    }
}
