/* moe devices */
#include "command.h"

static const char help[] =
    "usage: moe devices [options]\n\n"
    "Lists each backend with its devices, or why it did not load, and the\n"
    "device that MOE_BACKEND selects. It fails if that selects none.\n\n"
    "  --kernels            also list each operation's kernels, best first\n";

static json_t *list_kernels(const moe_device *device) {
    json_t *operations = json_object();
    for (uint32_t code = 1; code < MOE_OP_COUNT; code++) {
        json_t *names = json_array();
        const char *name = NULL;
        for (uint32_t i = 0; (name = moe_kernel_name(device, code, i)); i++)
            json_array_append_new(names, json_text(name));
        json_object_set_new(operations, moe_signature_of(code)->name, names);
    }
    return operations;
}

static void add_backend(void *backends, const char *name) {
    for (int32_t ordinal = 0, count = 1; ordinal < count; ordinal++) {
        text spec = {0};
        append(&spec, "%s:%d", name, ordinal);
        moe_device *device = NULL;
        if (moe_open(spec.chars, NULL, &device) != MOE_OK) {
            json_array_append_new(backends,
                                  json_pack("{s:s, s:i, s:o}", "backend", name, "ordinal", ordinal,
                                            "error", json_text(moe_last_error())));
            continue;
        }
        const moe_description about = moe_describe(device);
        json_t *entry = json_device(about);
        json_object_set_new(entry, "plugin", json_text(about.plugin));
        json_object_set_new(entry, "kernels", list_kernels(device));
        json_array_append_new(backends, entry);
        count = about.device_count;
        moe_close(device);
    }
}

static const char *string_of(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void print_device(json_t *entry, bool kernels) {
    printf("%s:%lld", string_of(entry, "backend"),
           json_integer_value(json_object_get(entry, "ordinal")));
    if (string_of(entry, "error")) {
        printf("  not available\n");
        print_indented(string_of(entry, "error"));
        return;
    }
    printf("  %s, %.1f GiB\n", string_of(entry, "name"),
           json_number_value(json_object_get(entry, "memory_bytes")) / (1 << 30));
    const char *operation = NULL;
    json_t *names = NULL;
    json_object_foreach(json_object_get(entry, "kernels"), operation, names) {
        if (!kernels)
            break;
        printf("    %-16s", operation);
        for (size_t i = 0; i < json_array_size(names); i++)
            printf(" %s", json_string_value(json_array_get(names, i)));
        putchar('\n');
    }
}

int devices_command(int argc, char **argv) {
    static const struct option options[] = {{"kernels", no_argument, NULL, 'k'}, COMMON_OPTIONS};
    bool kernels = false;
    while (next_option(argc, argv, "", options, help) == 'k')
        kernels = true;
    if (optind < argc) {
        fail("devices takes no arguments, got '%s'", argv[optind]);
        return trouble();
    }

    moe_device *selected = NULL;
    const bool opened = succeeded(moe_open(NULL, NULL, &selected));
    json_t *devices = json_array();
    moe_list_backends(add_backend, devices);
    if (wants_json()) {
        print_json(json_pack("{s:O, s:o}", "devices", devices, opened ? "selected" : "error",
                             opened ? json_device(moe_describe(selected)) : json_text(failure())));
    } else {
        for (size_t i = 0; i < json_array_size(devices); i++)
            print_device(json_array_get(devices, i), kernels);
        if (opened)
            printf("selected: %s:%d\n", moe_describe(selected).backend,
                   moe_describe(selected).ordinal);
        else
            (void)trouble();
    }
    json_decref(devices);
    if (opened)
        moe_close(selected);
    return opened ? EXIT_PASSED : EXIT_TROUBLE;
}
