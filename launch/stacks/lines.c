/* Source lines and inlined functions, from DWARF. One pass serves any number of addresses. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stacks.h"

enum { DEEPEST = 200 };

struct search { Dwarf_Die *unit; struct place *places; size_t count; bool *is_in_unit; };

static const char *text_of(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    return dw.dwarf_formstring(dw.dwarf_attr_integrate(die, name, &attribute));
}

static uint64_t number_of(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    uint64_t number;
    return dw.dwarf_formudata(dw.dwarf_attr_integrate(die, name, &attribute), &number) == 0 ? number : 0;
}

static void add_function(struct place *place, const char *function)
{
    place->lines = grown(place->lines, place->count, sizeof *place->lines);
    place->lines[place->count++] = (struct source_line){.function = function};
}

/* Give the innermost function so far its line. */
static void set_line(const struct search *search, struct place *place, const char *file, int line)
{
    const char *folder = file && *file != '/' ? text_of(search->unit, DW_AT_comp_dir) : NULL;
    struct source_line *last = &place->lines[place->count - 1];
    if (!file || asprintf(&last->file, "%s%s%s", folder ? folder : "", folder ? "/" : "", file) < 0)
        last->file = NULL;
    last->line = last->file ? line : 0;
}

static void enter_unit(const struct search *search, Dwarf_Die *unit, size_t i)
{
    (void)unit;
    if (!search->places[i].count) {
        search->is_in_unit[i] = true;
        add_function(&search->places[i], NULL);
    }
}

static void enter_inlined(const struct search *search, Dwarf_Die *die, size_t i)
{
    void *files;
    const char *name = text_of(die, DW_AT_linkage_name);
    if (!search->is_in_unit[i] || !(name || (name = text_of(die, DW_AT_name))) ||
        dw.dwarf_getsrcfiles(search->unit, &files, NULL) != 0)
        return;
    const char *file = dw.dwarf_filesrc(files, number_of(die, DW_AT_call_file), NULL, NULL);
    set_line(search, &search->places[i], file, (int)number_of(die, DW_AT_call_line));
    add_function(&search->places[i], name);
}

/* Call `enter` for each place that an entry's code holds, and tell whether there was one. */
static bool visit(const struct search *search, Dwarf_Die *die, void (*enter)(const struct search *, Dwarf_Die *, size_t))
{
    bool is_any = false;
    uint64_t base, begin, end;
    for (ptrdiff_t next = 0; (next = dw.dwarf_ranges(die, next, &base, &begin, &end)) > 0;) {
        size_t first = 0;
        for (size_t step = search->count; step; step /= 2)
            while (first + step <= search->count && search->places[first + step - 1].address < begin)
                first += step;
        /* The linker moves the code that it has dropped to address 0 or 1. */
        for (size_t i = first; begin > 1 && i < search->count && search->places[i].address < end; i++, is_any = true)
            enter(search, die, i);
    }
    return is_any;
}

/* A lambda or an OpenMP region stands inside a function whose code does not hold it, so all entries are visited. */
static void walk(const struct search *search, Dwarf_Die *parent, int depth)
{
    Dwarf_Die die;
    for (int status = dw.dwarf_child(parent, &die); status == 0 && depth < DEEPEST; status = dw.dwarf_siblingof(&die, &die)) {
        if (dw.dwarf_tag(&die) == DW_TAG_inlined_subroutine && !visit(search, &die, enter_inlined))
            continue;
        walk(search, &die, depth + 1);
    }
}

void find_lines(struct binary *binary, struct place *places, size_t count)
{
    if (!dw.is_loaded || !(binary->dwarf || (binary->dwarf = dw.dwarf_begin(binary->debug_fd, DWARF_C_READ))))
        return;
    Dwarf_Die unit;
    struct search search = {&unit, places, count, calloc(count + 1, sizeof(bool))};
    size_t header;
    for (uint64_t at = 0, next; search.is_in_unit && dw.dwarf_nextcu(binary->dwarf, at, &next, &header, 0, 0, 0) == 0; at = next) {
        if (!dw.dwarf_offdie(binary->dwarf, at + header, &unit) || !visit(&search, &unit, enter_unit))
            continue;
        walk(&search, &unit, 0);
        for (size_t i = 0; i < count; search.is_in_unit[i++] = false) {
            void *row = search.is_in_unit[i] ? dw.dwarf_getsrc_die(&unit, places[i].address) : NULL;
            int line;
            if (row && dw.dwarf_lineno(row, &line) == 0)
                set_line(&search, &places[i], dw.dwarf_linesrc(row, NULL, NULL), line);
        }
    }
    free(search.is_in_unit);
}

void free_lines(struct place *place)
{
    while (place->count)
        free(place->lines[--place->count].file);
    free(place->lines);
}

/* Read sorted addresses, and print ADDRESS, FUNCTION, FILE and LINE with a NUL after each, outermost first. */
int print_lines(const char *path, const char *identity)
{
    struct binary binary = {.path = (char *)path, .name = basename(path)};
    binary_open(&binary, open(path, O_RDONLY | O_NONBLOCK), "");
    struct place *places = NULL;
    size_t count = 0;
    for (uint64_t address; fread(&address, sizeof address, 1, stdin) == 1; count++) {
        places = grown(places, count, sizeof *places);
        places[count] = (struct place){.address = address};
    }
    if (strcmp(binary.identity, identity) == 0)
        find_lines(&binary, places, count);
    for (struct place *place = places; place < places + count; place++)
        for (struct source_line *one = place->lines; one < place->lines + place->count; one++)
            printf("%" PRIu64 "%c%s%c%s%c%d%c", place->address, 0, one->function ? one->function : "", 0,
                   one->file ? one->file : "", 0, one->line, 0);
    return 0;
}
