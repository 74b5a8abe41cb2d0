/* Checks a call's tensors against its signature. */
#include "validate.h"

#include "error.h"
#include "walk.h"

#include <inttypes.h>
#include <string.h>

enum { TEXT_SIZE = 128 };

/* Far beyond any memory, and small enough that three axes of it add up without overflow. */
static const int64_t MAX_EXTENT = INT64_C(1) << 56;

static moe_tensor *tensor_of(const moe_any_args *args, const moe_operand *operand) {
    return (moe_tensor *)((const char *)args + operand->offset);
}

static const char *list_text(char *text, const int64_t *values, int count) {
    text[0] = '\0';
    for (int i = 0; i < count; i++)
        append(text, TEXT_SIZE, "%s%" PRId64, i ? "," : "", values[i]);
    return text;
}

/* "TK|s" reads "[T,K] or [S+1]". */
static const char *forms_text(char *text, const char *forms) {
    text[0] = '\0';
    for (const char *c = forms; *c; c++) {
        if (*c == '|')
            append(text, TEXT_SIZE, "] or ");
        else
            append(text, TEXT_SIZE, "%s%c%s", c == forms || c[-1] == '|' ? "[" : ",",
                   *c >= 'a' ? *c - 'a' + 'A' : *c, *c >= 'a' ? "+1" : "");
    }
    append(text, TEXT_SIZE, "]");
    return text;
}

moe_status bind_size(call_facts *facts, char letter, int64_t value, const char *source) {
    const int at = letter - 'A';
    if (facts->sizes[at] == value && value != UNKNOWN)
        return MOE_OK;
    if (facts->sizes[at] != UNKNOWN)
        return fail(MOE_INVALID, "expected %c = %" PRId64 " as in %s, but %s has %c = %" PRId64,
                    letter, facts->sizes[at], facts->sources[at], source, letter, value);
    const int64_t least = strchr("TSRNMC", letter) ? 0 : 1;
    const int64_t most = letter == 'U'                    ? 1
                         : letter == 'E' || letter == 'L' ? MOE_MAX_EXPERTS
                                                          : INT32_MAX;
    if (value < least || value > most)
        return fail(MOE_INVALID,
                    "%s has %c = %" PRId64 ", outside the limits of %" PRId64 " to %" PRId64,
                    source, letter, value, least, most);
    facts->sizes[at] = value;
    facts->sources[at] = source;
    return MOE_OK;
}

static moe_status check_dtype(const moe_tensor *tensor, const moe_operand *operand,
                              call_facts *facts) {
    const int32_t dtype = tensor->dtype;
    const bool floating = dtype == MOE_F32 || dtype == MOE_F16 || dtype == MOE_BF16;
    const char *expected = NULL;
    switch (operand->type) {
    case MOE_TYPE_F32:
        expected = dtype == MOE_F32 ? NULL : "f32";
        break;
    case MOE_TYPE_I32:
        expected = dtype == MOE_I32 ? NULL : "i32";
        break;
    case MOE_TYPE_INT:
        expected = dtype == MOE_I32 || dtype == MOE_I64 ? NULL : "i32 or i64";
        break;
    case MOE_TYPE_BYTES:
        expected = moe_dtype_bytes(dtype) ? NULL : "a moe_dtype";
        break;
    default:
        expected = floating ? NULL : "f32, f16 or bf16";
    }
    if (expected)
        return fail(MOE_INVALID, "%s has dtype %s, expected %s", operand->name,
                    moe_dtype_name(dtype), expected);

    const bool or_f32 = operand->type == MOE_TYPE_DATA_OR_F32;
    if (operand->type != MOE_TYPE_DATA && operand->type != MOE_TYPE_BYTES &&
        !(or_f32 && dtype != MOE_F32))
        return MOE_OK;
    if (facts->dtype == MOE_NONE) {
        facts->dtype = dtype;
        facts->dtype_source = operand->name;
    }
    if (dtype != facts->dtype)
        return fail(MOE_INVALID, "%s has dtype %s, expected %s like %s%s", operand->name,
                    moe_dtype_name(dtype), moe_dtype_name(facts->dtype), facts->dtype_source,
                    or_f32 && facts->dtype != MOE_F32 ? ", or f32" : "");
    return MOE_OK;
}

static moe_status check_shape(const moe_tensor *tensor, const moe_operand *operand,
                              call_facts *facts) {
    char forms[TEXT_SIZE];
    char shape[TEXT_SIZE];
    const char *form = operand->shape;
    for (size_t rank; (rank = strcspn(form, "|")) != (size_t)tensor->rank; form += rank + 1)
        if (!form[rank])
            return fail(MOE_INVALID, "%s has rank %d, expected shape %s", operand->name,
                        tensor->rank, forms_text(forms, operand->shape));

    moe_status status = MOE_OK;
    for (int axis = 0; axis < tensor->rank && status == MOE_OK; axis++) {
        const int64_t length = tensor->shape[axis];
        if (form[axis] >= 'a')
            status = bind_size(facts, (char)(form[axis] - 'a' + 'A'),
                               length < 0 ? length : length - 1, operand->name);
        else
            status = bind_size(facts, form[axis], length, operand->name);
    }
    if (status == MOE_OK && form[0] == 'T' && form[1] == 'K')
        status = bind_size(facts, 'S', tensor->shape[0] * tensor->shape[1], operand->name);
    if (status != MOE_OK)
        return fail(status, "%s has shape [%s] for %s: %s", operand->name,
                    list_text(shape, tensor->shape, tensor->rank),
                    forms_text(forms, operand->shape), moe_last_error());
    return MOE_OK;
}

/* Whether every axis steps over all that the axes with smaller strides reach. */
static bool elements_distinct(const moe_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = 0;
        for (int other = 0; other < tensor->rank; other++)
            if (other != axis && tensor->stride[other] <= tensor->stride[axis])
                reach += (tensor->shape[other] - 1) * tensor->stride[other];
        if (tensor->shape[axis] > 1 && tensor->stride[axis] <= reach)
            return false;
    }
    return true;
}

/* Replaces the strides that mean nothing, and returns what is wrong with the others, or NULL. */
static const char *settle_strides(moe_tensor *tensor, uint32_t flags, bool written) {
    const int last = tensor->rank - 1;
    bool empty = false;
    for (int axis = 0; axis <= last; axis++)
        empty = empty || tensor->shape[axis] == 0;
    bool contiguous = true;
    int64_t packed = 1;
    for (int axis = last; axis >= 0; axis--) {
        if (tensor->shape[axis] == 1 || empty)
            tensor->stride[axis] = packed;
        contiguous = contiguous && tensor->stride[axis] == packed;
        if (tensor->stride[axis] < 0)
            return "strides of 0 or more";
        if (__builtin_mul_overflow(tensor->stride[axis], tensor->shape[axis], &packed) ||
            packed > MAX_EXTENT)
            return "a tensor that fits in memory";
    }
    if ((flags & MOE_OPERAND_CONTIGUOUS) && !contiguous)
        return "a contiguous tensor";
    if (tensor->stride[last] != 1) {
        if (!(flags & MOE_OPERAND_WEIGHT))
            return "a last stride of 1";
        if (tensor->shape[last - 1] == 1)
            tensor->stride[last - 1] = 1;
        if (tensor->stride[last - 1] != 1)
            return "a stride of 1 along one of the last two axes";
    }
    if (written && !contiguous && !elements_distinct(tensor))
        return "an output whose elements do not overlap";
    return NULL;
}

moe_status check_operands(moe_any_args *args, call_facts *facts) {
    const moe_signature *signature = moe_signature_of(args->op.code);
    *facts = (call_facts){0};
    for (int letter = 0; letter < LETTERS; letter++)
        facts->sizes[letter] = UNKNOWN;

    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_operand *operand = &signature->operands[i];
        moe_tensor *tensor = tensor_of(args, operand);
        if (!moe_present(tensor)) {
            if (tensor->mem.handle)
                return fail(MOE_INVALID, "%s has memory but no dtype", operand->name);
            if (!(operand->flags & MOE_OPERAND_OPTIONAL))
                return fail(MOE_INVALID, "%s is required, but absent", operand->name);
            *tensor = (moe_tensor){0};
            continue;
        }
        moe_status status = check_dtype(tensor, operand, facts);
        if (status == MOE_OK)
            status = check_shape(tensor, operand, facts);
        if (status != MOE_OK)
            return status;

        const bool written = moe_operand_written(&args->op, operand);
        const char *expected = settle_strides(tensor, operand->flags, written);
        char strides[TEXT_SIZE];
        if (expected)
            return fail(MOE_INVALID, "%s has strides [%s], expected %s", operand->name,
                        list_text(strides, tensor->stride, tensor->rank), expected);
        facts->writes = facts->writes || (written && moe_elements(tensor) > 0);
    }
    return MOE_OK;
}

int64_t stand_in_memory;

moe_status check_extent(const moe_device *device, const char *name, moe_mem mem, uint64_t bytes,
                        bool written) {
    if (!device->backend->measure || mem.handle == &stand_in_memory)
        return MOE_OK;
    uint64_t size = 0;
    const moe_status status =
        device->backend->measure(device->state, mem, written, &size, thread_error());
    if (status != MOE_OK)
        return fail(status, "%s: %s", name, moe_last_error());
    EXPECT(mem.offset <= size && bytes <= size - mem.offset,
           "%s ends at byte %" PRIu64 " of a buffer of %" PRIu64, name, mem.offset + bytes, size);
    return MOE_OK;
}

moe_status check_memory(const moe_device *device, const moe_any_args *args) {
    const moe_signature *signature = moe_signature_of(args->op.code);
    for (uint32_t i = 0; i < signature->operand_count; i++) {
        const moe_operand *operand = &signature->operands[i];
        const moe_tensor *tensor = tensor_of(args, operand);
        if (moe_elements(tensor) == 0)
            continue;
        if (!tensor->mem.handle)
            return fail(MOE_INVALID, "%s has elements, but its memory is null", operand->name);
        const int bytes = moe_dtype_bytes(tensor->dtype);
        if (gap_to_alignment(device, tensor->mem, (uint64_t)bytes))
            return fail(MOE_INVALID, "%s is not aligned to its elements of %d bytes", operand->name,
                        bytes);
        if (device->backend->measure)
            TRY(check_extent(device, operand->name, tensor->mem, (uint64_t)span_of(tensor) * bytes,
                             moe_operand_written(&args->op, operand)));
    }
    return MOE_OK;
}
