/* Giving each label, under each parent, a small number. Lock-free, and shared by processes. */
#include <string.h>

#include "hook.h"
#include "labels.h"

#define CATCH_ALL "(other regions)"

enum { TABLE_SLOTS = 2 * MAX_PATHS };
/* Only notes and catch-alls get these. The other spare paths also serve labels that come after a flood. */
enum { LAST_PATHS = SPARE_PATHS / 4 };

struct key {
    const char *label;
    size_t length;
    uint32_t parent, lane;
    enum kind kind;
};

static inline uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static inline uint32_t first_slot(struct key key)
{
    uint64_t hash = mix(key.length << 40, key.parent | key.lane << 16), word = 0;
    if (key.length < 8) {
        for (size_t i = 0; i < key.length; i++)
            word = word << 8 | (unsigned char)key.label[i];
    } else {
        for (size_t i = 0; i + 8 < key.length; i += 8) {
            memcpy(&word, key.label + i, 8);
            hash = mix(hash, word);
        }
        memcpy(&word, key.label + key.length - 8, 8);
    }
    return (uint32_t)(mix(hash, word) >> 40) % TABLE_SLOTS;
}

static inline uint32_t look_up(struct key key)
{
    /* The table is never more than half full, unless the program has written over it. */
    for (uint32_t slot = first_slot(key), end = slot + TABLE_SLOTS; slot < end; slot++) {
        uint32_t number = ACQUIRE(rank->table[slot % TABLE_SLOTS]) % MAX_PATHS;
        const struct path *path = &rank->paths[number];
        if (!number || (path->parent == key.parent && path->lane == key.lane && path->kind == key.kind &&
                        path->length == key.length && !memcmp(rank->text + path->text, key.label, key.length)))
            return number;
    }
    return 0;
}

/* Leaves room for `spare` catch-alls. */
static uint32_t add(struct key key, uint32_t spare)
{
    uint32_t path_limit = MAX_PATHS - spare;
    uint64_t text_limit = TEXT_BYTES - spare * sizeof CATCH_ALL;
    if (RELAXED(rank->paths_used) >= path_limit)
        return 0;
    uint64_t text = RELAXED(rank->text_used), bytes = key.length + 1;
    do
        if (text + bytes > text_limit || !back_text(text + bytes))
            return 0;
    while (!atomic_compare_exchange_weak(&rank->text_used, &text, text + bytes));
    uint32_t number = RELAXED(rank->paths_used);
    do
        if (number >= path_limit)
            return 0;
    while (!atomic_compare_exchange_weak(&rank->paths_used, &number, number + 1));

    struct path *path = &rank->paths[number];
    memcpy(rank->text + text, key.label, bytes);
    path->text = (uint32_t)text;
    path->length = (uint32_t)key.length;
    path->parent = (uint16_t)key.parent;
    path->lane = (uint16_t)key.lane;
    path->kind = (uint8_t)key.kind;
    path->depth = (uint8_t)(rank->paths[key.parent].depth + 1);
    PUBLISH(path->ready, 1);

    for (uint32_t slot = first_slot(key), end = slot + TABLE_SLOTS; slot < end; slot++) {
        uint16_t empty = 0;
        if (atomic_compare_exchange_strong(&rank->table[slot % TABLE_SLOTS], &empty, (uint16_t)number))
            break;
    }
    return number;
}

__attribute__((noinline)) static uint32_t add_or_catch(struct key key)
{
    if (key.kind >= COUNTS)
        return add(key, 0);
    const struct path *parent = &rank->paths[key.parent];
    bool in_catch_all = parent->length == strlen(CATCH_ALL) && !memcmp(rank->text + parent->text, CATCH_ALL, parent->length);
    uint32_t number = add(key, in_catch_all || joins_flood(key.label) ? SPARE_PATHS : LAST_PATHS);
    if (number)
        return number;
    rank->unnamed++;
    key.label = CATCH_ALL;
    key.length = strlen(CATCH_ALL);
    number = look_up(key);
    return number ? number : add(key, 0);
}

__attribute__((noinline)) static uint32_t search(struct lane *lane, uint32_t parent, enum kind kind, const char *label)
{
    struct key key = {label, strlen(label), parent, (uint32_t)(lane - rank->lanes), kind};
    uint32_t number = look_up(key);
    return number ? number : add_or_catch(key);
}

uint32_t find_path(struct lane *lane, uint32_t parent, enum kind kind, const char *label)
{
    label = label ? label : "";
    /* Programs repeat themselves, so first try what followed the previous path the last time. */
    struct path *previous = &rank->paths[lane->last_found % MAX_PATHS];
    uint32_t number = previous->followed_by % MAX_PATHS;
    const struct path *guess = &rank->paths[number];
    if (!number || guess->parent != parent || guess->kind != kind || strcmp(rank->text + guess->text, label) != 0) {
        number = search(lane, parent, kind, label);
        /* The root belongs to no lane. */
        if (lane->last_found)
            previous->followed_by = (uint16_t)number;
    }
    lane->last_found = number;
    return number;
}
