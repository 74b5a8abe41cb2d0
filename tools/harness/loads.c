#include "loads.h"

#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_FILE_BYTES = 16 << 20, MAX_DEPTH = 16 };

typedef struct search {
    const char *selector;
    size_t experts;
    const json_t *found;
    text path;
    text others; /* lists that did not fit */
    int other_count;
} search;

static void visit(search *for_list, json_t *value, int depth) {
    const size_t length = strlen(for_list->path.chars);
    if (json_is_number(json_array_get(value, 0)) || json_is_number(json_array_get(value, 1))) {
        if (json_array_size(value) == for_list->experts &&
            strstr(for_list->path.chars, for_list->selector))
            for_list->found = value;
        else if (for_list->other_count++ < 3)
            append(&for_list->others, ", %zu in %s", json_array_size(value),
                   length ? for_list->path.chars : "the file");
        return;
    }
    void *member = json_object_iter(value);
    for (size_t i = 0;
         depth < MAX_DEPTH && !for_list->found && (member || i < json_array_size(value)); i++) {
        for_list->path.chars[length] = '\0';
        if (member)
            append(&for_list->path, "/%s", json_object_iter_key(member));
        else
            append(&for_list->path, "/%zu", i);
        if (!same(for_list->path.chars, "/layers")) /* numbers of layers, not loads */
            visit(for_list, member ? json_object_iter_value(member) : json_array_get(value, i),
                  depth + 1);
        member = json_object_iter_next(value, member);
    }
}

/* "9.000" is nine thousand in some countries, and nine in others. */
static bool is_ambiguous(const char *word) {
    const size_t digits = strspn(word, "0123456789");
    return digits >= 1 && digits <= 3 && *word != '0' && same(word + digits, ".000");
}

static bool add_count(json_t *list, const char *word, int line) {
    char *end = NULL;
    const double value = strtod(word, &end);
    if (is_ambiguous(word))
        return fail("line %d: '%s' may or may not be in thousands; write it with no point", line,
                    word);
    return (!*end && json_array_append_new(list, json_real(value)) == 0) ||
           fail("line %d: expected a count, got '%.40s'; the file must hold counts alone", line,
                word);
}

static json_t *parse_plain(char *chars) {
    json_t *list = json_array();
    for (int line = 1; chars; line++)
        for (char *rest = strsep(&chars, "\n"); rest;) {
            const char *word = strsep(&rest, " \t\r,;\"");
            if (*word && !add_count(list, word, line)) {
                json_decref(list);
                return NULL;
            }
        }
    return list;
}

static json_t *parse(char *chars, size_t size) {
    json_error_t error;
    if (size > MAX_FILE_BYTES || strlen(chars) != size) {
        fail(size > MAX_FILE_BYTES ? "it is larger than 16 MiB" : "it is not UTF-8 text");
        return NULL;
    }
    chars += strncmp(chars, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    const char first = chars[strspn(chars, " \t\r\n")];
    if (first != '{' && first != '[')
        return parse_plain(chars);
    json_t *document = json_loads(chars, JSON_REJECT_DUPLICATES, &error);
    if (!document)
        fail("line %d: %s", error.line, error.text);
    return document;
}

static bool take_counts(const json_t *list, double *loads) {
    double sum = 0;
    for (size_t i = 0; i < json_array_size(list); i++) {
        loads[i] = json_number_value(json_array_get(list, i));
        if (!json_is_number(json_array_get(list, i)) || loads[i] < 0 || loads[i] > 1e18 ||
            loads[i] != rint(loads[i]))
            return fail("the count of expert %zu is not a whole number from 0 to 1e18", i);
        sum += loads[i];
    }
    return sum > 0 || fail("every count is 0");
}

bool read_loads(const char *path, const char *selector, int32_t experts, double *loads,
                text *source) {
    FILE *file = fopen(path, "rb");
    if (!file)
        return fail("%s: %s", path, strerror(errno));
    char *chars = allocate(MAX_FILE_BYTES + 2, 1);
    const size_t size = fread(chars, 1, MAX_FILE_BYTES + 1, file);
    const bool has_commas = strchr(chars, ',');
    json_t *document = !ferror(file) || fail("%s", strerror(errno)) ? parse(chars, size) : NULL;
    (void)fclose(file);
    free(chars);

    search for_list = {.selector = selector ? selector : "", .experts = (size_t)experts};
    visit(&for_list, document, 0);
    if (document && !for_list.found)
        fail("expected %d counts, one for each expert%s%s, but found %s%s", experts,
             selector ? ", under " : "", for_list.selector,
             for_list.other_count ? for_list.others.chars + 2 : "no list of numbers",
             for_list.other_count > 3 ? ", ..." : "");
    if (has_commas && !for_list.found && json_array_size(document) > for_list.experts &&
        json_is_number(json_array_get(document, 0)))
        fail("%s; a comma ends a count, so write thousands without one", failure());
    const bool ok = for_list.found && take_counts(for_list.found, loads);
    append(source, "%s", for_list.path.chars);
    json_decref(document);
    return ok || fail("%s: %s", path, failure());
}
