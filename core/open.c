/* Turns a spec such as "cuda:1,cpu" into an open device. */
#include "device.h"
#include "error.h"

#include <moe/inspect.h>

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SPEC "cuda,hip,opencl,cpu"

enum { MAX_ENTRIES = 64 };

typedef struct entry {
    char name[PLUGIN_NAME_SIZE];
    int32_t ordinal;
} entry;

typedef struct entry_list {
    entry entries[MAX_ENTRIES];
    int count;
} entry_list;

/* Reads name[:ordinal] and the spaces around it. Returns what follows, or NULL. */
static const char *parse_entry(const char *text, entry *parsed) {
    text += strspn(text, " ");
    const size_t length = plugin_name_length(text);
    if (length == 0 || length >= sizeof parsed->name)
        return NULL;
    *parsed = (entry){0};
    memcpy(parsed->name, text, length);
    text += length;
    if (text[0] == ':' && isdigit((unsigned char)text[1])) {
        char *end = NULL;
        const long ordinal = strtol(text + 1, &end, 10);
        if (ordinal > INT32_MAX)
            return NULL;
        parsed->ordinal = (int32_t)ordinal;
        text = end;
    }
    return text + strspn(text, " ");
}

static bool parse_spec(const char *text, entry_list *list) {
    for (list->count = 0; list->count < MAX_ENTRIES; text++) {
        text = parse_entry(text, &list->entries[list->count++]);
        if (!text || *text != ',')
            return text && !*text;
    }
    return false;
}

static moe_status open_entry(const entry *wanted, void *native, moe_device *device) {
    const moe_status status = plugin_load("backend", wanted->name, &device->file);
    if (status != MOE_OK)
        return status;
    device->backend = ((const moe_backend *(*)(void))device->file.entry)();
    if (!device->backend || device->backend->size < sizeof(moe_backend))
        return fail(
            MOE_UNAVAILABLE, "%s is for another ABI version: its table has %u bytes, not %zu",
            device->file.path, device->backend ? device->backend->size : 0, sizeof(moe_backend));
    memcpy(device->name, wanted->name, sizeof device->name);
    device->ordinal = wanted->ordinal;
    device->hardware = (moe_hardware){0};
    return device->backend->open(wanted->ordinal, native, &device->state, &device->hardware,
                                 thread_error());
}

moe_status moe_open(const char *spec, void *native, moe_device **device) {
    if (!device)
        return fail(MOE_INVALID, "open: device is null");
    *device = NULL;
    if (!spec || !*spec)
        spec = secure_getenv("MOE_BACKEND");
    if (!spec || !*spec)
        spec = DEFAULT_SPEC;
    entry_list list;
    if (!parse_spec(spec, &list))
        return fail(MOE_INVALID,
                    "bad backend name in \"%s\": expected a list of name[:ordinal] such as "
                    "\"cuda:1,cpu\", with names made of a-z, 0-9 and _",
                    spec);
    if (native && list.count > 1)
        return fail(MOE_INVALID, "open: a native object needs one backend, got \"%s\"", spec);

    moe_device *opened = calloc(1, sizeof *opened);
    if (!opened)
        return fail(MOE_OUT_OF_MEMORY, "open: out of host memory");
    moe_status status = MOE_UNAVAILABLE;
    for (int i = 0; i < list.count; i++) {
        status = open_entry(&list.entries[i], native, opened);
        if (status == MOE_OK) {
            *device = opened;
            return MOE_OK;
        }
        append(opened->passed_over, sizeof opened->passed_over, "%s%s: %s", i ? "\n" : "",
               list.entries[i].name, moe_last_error());
    }
    if (list.count == 1)
        status = fail(status, "%s", opened->passed_over);
    else
        status =
            fail(MOE_UNAVAILABLE, "no backend of \"%s\" opens:\n%s", spec, opened->passed_over);
    free(opened);
    return status;
}

void moe_close(moe_device *device) {
    if (device)
        device->backend->close(device->state);
    free(device);
}

static void add_name(void *user, const char *name) {
    entry_list *list = user;
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->entries[i].name, name) == 0)
            return;
    if (list->count < MAX_ENTRIES && parse_entry(name, &list->entries[list->count]))
        list->count++;
}

void moe_list_backends(void (*visit)(void *user, const char *name), void *user) {
    entry_list list;
    parse_spec(DEFAULT_SPEC, &list);
    plugin_list("backend", add_name, &list);
    for (int i = 0; i < list.count; i++)
        visit(user, list.entries[i].name);
}
