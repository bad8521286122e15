/* Numbering texts, frames and stacks, and writing each once. A line is a letter and fields, with tabs between:
 *
 *   t TEXT
 *   f FUNCTION LIBRARY FILE LINE BINARY ADDRESS     all but LINE and ADDRESS are the numbers of texts
 *   s PARENT FRAME
 *   r TIME BEGIN END STACK PID TID STATE RANK       a sample; see look.c
 *   m WHAT DETAIL                                   something that is missing
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stacks.h"

/* These bound the spool, and our memory. Past them, frames lose their lines, and then stacks their ends. */
enum { MOST_TEXT_BYTES = 8 << 20, MOST_LINES = 50000, MOST_STACKS = 300000 };

struct slot { uint64_t key; uint32_t value; } __attribute__((packed));

uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15) + 1;
    hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return hash ^ hash >> 29;
}

static void *or_exit(void *memory)
{
    if (!memory)
        exit(1);
    return memory;
}

void *grown(void *items, size_t count, size_t item_bytes)
{
    return count & (count - 1) ? items : or_exit(realloc(items, (count ? 2 * count : 1) * item_bytes));
}

static struct slot *slot_of(const struct map *map, uint64_t key)
{
    size_t at = key % map->size;
    while (map->slots[at].key && map->slots[at].key != key)
        at = (at + 1) % map->size;
    return &map->slots[at];
}

uint32_t *map_at(struct map *map, uint64_t key)
{
    if (4 * map->used >= 3 * map->size) {
        struct map old = *map;
        map->size = old.size ? 2 * old.size : 1024;
        map->slots = or_exit(calloc(map->size, sizeof *map->slots));
        for (size_t i = 0; i < old.size; i++)
            if (old.slots[i].key)
                *slot_of(map, old.slots[i].key) = old.slots[i];
        free(old.slots);
    }
    struct slot *slot = slot_of(map, key);
    map->used += !slot->key;
    slot->key = key;
    return (uint32_t *)((char *)slot + offsetof(struct slot, value));
}

void map_clear(struct map *map)
{
    free(map->slots);
    *map = (struct map){0};
}

static uint64_t hash_of(const char *text)
{
    uint64_t hash = 0;
    for (size_t left = strlen(text), bytes; left; text += bytes, left -= bytes) {
        uint64_t word = 0;
        memcpy(&word, text, bytes = left < 8 ? left : 8);
        hash = mix(hash, word);
    }
    return hash;
}

/* Only a key that has a number is kept, so that a full table stays as it is. */
static uint32_t known(const struct map *map, uint64_t key) { return map->size ? slot_of(map, key)->value : 0; }

static uint32_t text_number(const char *text)
{
    static struct map texts;
    static size_t bytes;
    if (!text || !*text)
        return 0;
    uint64_t key = hash_of(text);
    if (known(&texts, key))
        return known(&texts, key);
    if (bytes > MOST_TEXT_BYTES && strcmp(text, "(other functions)") != 0)
        return text_number("(other functions)");
    bytes += strlen(text) + 32;
    fputs("t\t", stdout);
    for (; *text; text++)
        putchar(*text == '\n' || *text == '\t' ? ' ' : *text);
    putchar('\n');
    uint32_t *number = map_at(&texts, key);
    return *number = (uint32_t)texts.used;
}

uint32_t frame_number(const char *function, const char *library, const char *file, int line, const char *binary,
                      uint64_t address)
{
    static struct map frames;
    uint32_t texts[] = {text_number(function), text_number(library), text_number(file), text_number(binary)};
    uint64_t key = mix(mix(0, (uint64_t)line), address);
    for (size_t i = 0; i < COUNT(texts); i++)
        key = mix(key, texts[i]);
    if (known(&frames, key))
        return known(&frames, key);
    if (frames.used >= MOST_LINES && (line || address))
        return frame_number(function, library, file, 0, NULL, 0);
    printf("f\t%u\t%u\t%u\t%d\t%u\t%" PRIu64 "\n", texts[0], texts[1], texts[2], line, texts[3], address);
    uint32_t *number = map_at(&frames, key);
    return *number = (uint32_t)frames.used;
}

uint32_t stack_number(const uint32_t *frames, int count)
{
    static struct map stacks;
    uint32_t stack = 0;
    while (count--) {
        uint32_t frame = frames[count];
        if (stacks.used >= MOST_STACKS && !known(&stacks, mix(mix(0, stack), frame)))
            frame = frame_number("(other functions)", NULL, NULL, 0, NULL, 0), count = 0;
        uint32_t *number = map_at(&stacks, mix(mix(0, stack), frame));
        if (!*number) {
            *number = (uint32_t)stacks.used;
            printf("s\t%u\t%u\n", stack, frame);
        }
        stack = *number;
    }
    return stack;
}

void report_missing(const char *what, const char *detail)
{
    static struct map reported;
    if (!(*map_at(&reported, hash_of(what)))++)
        printf("m\t%s\t%s\n", what, detail);
}
