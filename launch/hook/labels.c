#include "labels.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

#define DIGITS "0123456789"
#define PAST(text, prefix) (strncmp(text, prefix, sizeof prefix - 1) == 0 ? (text) + sizeof prefix - 1 : NULL)

/* PyTorch's getNvtxStr writes "aten::mm, seq = 17, op_id = 40, sizes = [[2, 3], []], input_op_ids = [(39,0)]",
 * and any of those fields may be missing. Returns the end of the one that begins at `at`, or NULL. */
static const char *past_torch_field(const char *at)
{
    const char *value;
    if ((value = PAST(at, ", seq = ")) || (value = PAST(at, ", op_id = ")))
        return strspn(value, DIGITS) ? value + strspn(value, DIGITS) : NULL;
    if (!(value = PAST(at, ", sizes = [[")) && !(value = PAST(at, ", input_op_ids = [(")))
        return NULL;
    const char *last = memrchr(value, ']', strspn(value, DIGITS "[](), -"));
    return last ? last + 1 : NULL;
}

/* Where PyTorch's fields begin, if the label ends in nothing else. */
static const char *torch_fields(const char *label)
{
    for (const char *first = label; (first = strchr(first, ',')); first++) {
        const char *at = first;
        while (at && *at)
            at = past_torch_field(at);
        if (at)
            return first;
    }
    return NULL;
}

/* XLA writes "XlaModule:#hlo_module=jit_step,program_id=3317#", and counts its compilations in that id.
 * The number in "Thunk:#hlo_op=dot_general.1#" tells two operations apart, so it stays. */
static const char *xla_counter(const char *label, const char **rest)
{
    const char *fields = strstr(label, ":#"), *field = fields ? strstr(fields, ",program_id=") : NULL;
    if (field) {
        const char *value = strchr(field, '=') + 1;
        *rest = value + strspn(value, DIGITS);
    }
    return field;
}

const char *without_counters(const char *label, char room[LABEL_ROOM])
{
    if (!label || !strchr(label, '='))
        return label;
    const char *rest = "", *cut = torch_fields(label);
    cut = cut ? cut : xla_counter(label, &rest);
    if (!cut || (size_t)(cut - label) + strlen(rest) >= LABEL_ROOM)
        return label;
    strcpy(mempcpy(room, label, (size_t)(cut - label)), rest);
    return room;
}

/* Labels with the same stem are a flood from this many on. */
enum { FLOOD = 32 };
enum { STEM_BITS = 16, TEXT_BITS = 19 };

static uint64_t add_to_hash(uint64_t hash, char letter)
{
    return (hash + (unsigned char)letter) * UINT64_C(0x9e3779b97f4a7c15);
}

bool joins_flood(const char *label)
{
    /* Both go by hashes alone, so that a flood of any size takes no more memory than this. */
    static _Atomic uint8_t texts_with_stem[1 << STEM_BITS], seen_texts[1 << TEXT_BITS >> 3];
    if (!strpbrk(label, DIGITS))
        return false;
    /* The stem leaves out hexadecimal digits too, for the sake of addresses and ids. */
    uint64_t stem = 0, text = 0;
    for (const char *at = label; *at; at++) {
        text = add_to_hash(text, *at);
        if ((*at < '0' || *at > '9') && (*at < 'a' || *at > 'f'))
            stem = add_to_hash(stem, *at);
    }
    _Atomic uint8_t *count = &texts_with_stem[stem >> (64 - STEM_BITS)];
    if (*count >= FLOOD)
        return true;
    /* One label under many parents, or in many threads, is no flood. */
    text >>= 64 - TEXT_BITS;
    uint8_t bit = (uint8_t)(1 << text % 8);
    if (!(atomic_fetch_or(&seen_texts[text / 8], bit) & bit))
        ++*count;
    return false;
}
