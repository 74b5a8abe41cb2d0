/* Compiled programs, kept in $XDG_CACHE_HOME/libmoe or ~/.cache/libmoe. A file is a checksum and
 * the driver's binary: drivers crash on damaged binaries, so none reaches them. */
#include "device.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* FNV-1a */
static uint64_t hash(uint64_t state, const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++)
        state = (state ^ ((const unsigned char *)data)[i]) * UINT64_C(0x100000001b3);
    return state;
}

uint64_t cache_key(cl_device_id id, const char *source, const char *options) {
    static const cl_device_info identity[] = {CL_DEVICE_VENDOR, CL_DEVICE_NAME, CL_DEVICE_VERSION,
                                              CL_DRIVER_VERSION};
    uint64_t key = hash(UINT64_C(0xcbf29ce484222325), source, strlen(source) + 1);
    for (size_t i = 0; i < sizeof identity / sizeof *identity; i++) {
        char text[1024] = "";
        clGetDeviceInfo(id, identity[i], sizeof text - 1, text, NULL);
        key = hash(key, text, strlen(text) + 1);
    }
    return hash(key, options, strlen(options));
}

/* False if the user has no cache folder. */
static bool cache_path(uint64_t key, char path[PATH_MAX]) {
    const char *cache = secure_getenv("XDG_CACHE_HOME");
    const bool has_cache = cache && cache[0] == '/';
    const char *root = has_cache ? cache : secure_getenv("HOME");
    return root && root[0] == '/' &&
           snprintf(path, PATH_MAX, "%s%s/libmoe/opencl-%016" PRIx64 ".bin", root,
                    has_cache ? "" : "/.cache", key) < PATH_MAX;
}

/* The binary in the key's file, or NULL. */
static unsigned char *read_binary(uint64_t key, size_t *bytes) {
    char path[PATH_MAX];
    FILE *file = cache_path(key, path) ? fopen(path, "rbe") : NULL;
    if (!file)
        return NULL;
    struct stat about;
    uint64_t checksum = 0;
    unsigned char *binary = NULL;
    if (fstat(fileno(file), &about) == 0 && about.st_size > (off_t)sizeof checksum &&
        fread(&checksum, sizeof checksum, 1, file) == 1) {
        *bytes = about.st_size - sizeof checksum;
        binary = malloc(*bytes);
    }
    if (binary && (fread(binary, *bytes, 1, file) != 1 || hash(key, binary, *bytes) != checksum)) {
        free(binary);
        binary = NULL;
    }
    fclose(file);
    return binary;
}

cl_program cache_load(const opencl_device *device, uint64_t key, const char *options) {
    size_t bytes = 0;
    unsigned char *binary = read_binary(key, &bytes);
    if (!binary)
        return NULL;
    cl_program program = clCreateProgramWithBinary(device->context, 1, &device->id, &bytes,
                                                   (const unsigned char **)&binary, NULL, NULL);
    free(binary);
    if (program && clBuildProgram(program, 1, &device->id, options, NULL, NULL) != CL_SUCCESS) {
        clReleaseProgram(program);
        return NULL;
    }
    return program;
}

/* An adopted context may have several devices, and the program lists a binary for each. */
static unsigned char *program_binary(cl_program program, cl_device_id id, size_t *bytes) {
    enum { MAX_DEVICES = 64 };
    cl_device_id devices[MAX_DEVICES] = {0};
    size_t sizes[MAX_DEVICES] = {0};
    unsigned char *binaries[MAX_DEVICES] = {0};
    size_t listed = 0;
    if (clGetProgramInfo(program, CL_PROGRAM_DEVICES, sizeof devices, devices, &listed) ||
        clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof sizes, sizes, NULL))
        return NULL;
    for (size_t i = 0; i < MAX_DEVICES; i++) {
        if (devices[i] != id || sizes[i] == 0)
            continue;
        *bytes = sizes[i];
        binaries[i] = malloc(*bytes);
        if (binaries[i] && !clGetProgramInfo(program, CL_PROGRAM_BINARIES, listed, binaries, NULL))
            return binaries[i];
        free(binaries[i]);
        break;
    }
    return NULL;
}

static void make_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

/* The file appears whole or not at all, so processes may start together. */
void cache_store(cl_program program, cl_device_id id, uint64_t key) {
    char path[PATH_MAX];
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    size_t bytes = 0;
    unsigned char *binary = cache_path(key, path) ? program_binary(program, id, &bytes) : NULL;
    if (!binary)
        return;
    make_folders(path);
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    const int file = mkstemp(draft);
    if (file >= 0) {
        const uint64_t checksum = hash(key, binary, bytes);
        const bool written = write(file, &checksum, sizeof checksum) == sizeof checksum &&
                             write(file, binary, bytes) == (ssize_t)bytes;
        if (close(file) != 0 || !written || rename(draft, path) != 0)
            unlink(draft);
    }
    free(binary);
}
