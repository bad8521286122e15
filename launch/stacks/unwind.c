/* From registers and a stack to frames.
 *
 * libdw reads each address's call frame information once. What it says is kept with the address's names, for all
 * processes that map the file, so a frame then costs one look-up.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stacks.h"

#ifdef __aarch64__
/* The registers that a frame's address can rest on. The top of a return address may hold a signature. */
static const int followed[] = {LINK, SP, 29, 19};
#define ADDRESS_BITS ((UINT64_C(1) << 48) - 1)
#else
static const int followed[] = {LINK, SP, 6, 3};
#define ADDRESS_BITS UINT64_MAX
#endif

enum { MOST_SITES = 100000, MOST_INLINED = 8, PAGE = 4096, SCAN_BYTES = 16384, SCAN_TRIES = 6 };
/* Larger debug information is left to the merge, which neither shares the job's cores nor runs on every node. */
enum { SMALL_DEBUG_BYTES = 512 << 10 };
enum { CFA = REGISTERS, UNDEFINED, UNKNOWN };

/* A value is a register or the frame's address, plus an offset, or else what is stored there. */
struct rule { int32_t offset; uint8_t base; bool is_stored; };

struct site {
    struct rule cfa, rules[COUNT(followed)];
    /* Innermost first. */
    uint32_t frames[MOST_INLINED];
    uint8_t frame_count;
    bool is_signal, is_interpreter, runs_python;
    uint64_t function;
};

static struct site *sites;
static struct map site_numbers;

static void forget_sites(void)
{
    free(sites);
    sites = NULL;
    map_clear(&site_numbers);
}

static struct rule rule_of(const Dwarf_Op *ops, size_t count, bool is_stored)
{
    struct rule rule = {0, UNKNOWN, is_stored};
    for (const Dwarf_Op *op = ops; op < ops + count; op++) {
        if (op->atom == DW_OP_call_frame_cfa)
            rule.base = CFA;
        else if (op->atom == DW_OP_plus_uconst)
            rule.offset += (int32_t)op->number;
        else if ((op->atom == DW_OP_bregx || op->atom == DW_OP_regx) && op->number < REGISTERS)
            rule = (struct rule){op->atom == DW_OP_bregx ? (int32_t)op->number2 : 0, (uint8_t)op->number, is_stored && op->atom == DW_OP_bregx};
        else if (op->atom >= DW_OP_breg0 && op->atom < DW_OP_breg0 + REGISTERS)
            rule = (struct rule){(int32_t)op->number, (uint8_t)(op->atom - DW_OP_breg0), is_stored};
        else if (op->atom == DW_OP_stack_value)
            rule.is_stored = false;
        else if (op->atom == DW_OP_deref && !rule.is_stored)
            rule.is_stored = true;
        else
            return (struct rule){.base = UNKNOWN};
    }
    return rule;
}

static void read_rules(const struct binary *binary, uint64_t address, struct site *site)
{
    void *frame;
    Dwarf_Op room[3], *ops;
    size_t count;
    site->cfa.base = UNKNOWN;
    if (!binary->cfi || dw.dwarf_cfi_addrframe(binary->cfi, address, &frame) != 0)
        return;
    dw.dwarf_frame_info(frame, NULL, NULL, &site->is_signal);
    if (dw.dwarf_frame_cfa(frame, &ops, &count) == 0)
        site->cfa = rule_of(ops, count, false);
    for (size_t i = 0; i < COUNT(followed); i++) {
        if (dw.dwarf_frame_register(frame, followed[i], room, &ops, &count) != 0)
            site->rules[i].base = UNKNOWN;
        else if (count)
            site->rules[i] = rule_of(ops, count, true);
        else if (followed[i] == SP)
            site->rules[i].base = CFA;
        else
            site->rules[i].base = ops && followed[i] == LINK ? UNDEFINED : (uint8_t)followed[i];
    }
    free(frame);
}

static void name_site(struct binary *binary, uint64_t address, struct site *site)
{
    char function[NAME_BYTES], whose[NAME_BYTES + sizeof binary->identity];
    site->function = function_at(binary, address, function);
    site->runs_python = strncmp(function, "_PyEval_EvalFrameDefault", 24) == 0;
    site->is_interpreter = is_interpreter(binary) || strncmp(function + (*function == '_'), "PyEval_", 7) == 0;
    /* With no Python frame to stand for them, the interpreter's own are one row. */
    if (is_interpreter(binary))
        *function = 0;
    struct place place = {.address = address};
    bool is_small = binary->debug_bytes <= SMALL_DEBUG_BYTES, is_wanted = binary->debug_bytes && !site->is_interpreter;
    if (is_wanted && is_small)
        find_lines(binary, &place, 1);
    for (size_t i = place.count < MOST_INLINED ? place.count : MOST_INLINED; i--;) {
        const struct source_line *one = &place.lines[i];
        site->frames[site->frame_count++] = frame_number(i ? one->function : function, binary->name, one->file, one->line, NULL, 0);
    }
    snprintf(whose, sizeof whose, "%s %s", binary->identity, binary->path);
    bool is_left = is_wanted && !is_small;
    if (!site->frame_count)
        site->frames[site->frame_count++] = frame_number(function, binary->name, NULL, 0, is_left ? whose : NULL, is_left ? address : 0);
    free_lines(&place);
}

static uint64_t in_binary(const struct mapping *mapping, uint64_t address)
{
    return address_of_offset(mapping->binary, address - mapping->begin + mapping->offset);
}

static uint32_t site_at(const struct mapping *mapping, uint64_t address)
{
    address = in_binary(mapping, address);
    uint32_t *number = map_at(&site_numbers, mix(mix(0, mapping->binary->number), address));
    if (!*number) {
        *number = (uint32_t)site_numbers.used;
        sites = grown(sites, *number - 1, sizeof *sites);
        sites[*number - 1] = (struct site){0};
        read_rules(mapping->binary, address, &sites[*number - 1]);
        name_site(mapping->binary, address, &sites[*number - 1]);
        if (*number % 4 == 0)
            keep_memory_low();
    }
    return *number - 1;
}

struct walk {
    struct process *process;
    struct stack_copy copy;
    uint32_t sites[MOST_FRAMES];
    int count, tries;
    bool left_the_mappings;
    uint64_t page_address;
    unsigned char page[PAGE];
};

/* The address may be any number. Beyond the copy lie outer frames, which have hardly changed in the moment since. */
static bool read_word(struct walk *walk, uint64_t address, uint64_t *word)
{
    if (address % 8 || address < walk->copy.begin)
        return false;
    if (walk->copy.size >= 8 && address - walk->copy.begin <= walk->copy.size - 8)
        return memcpy(word, walk->copy.bytes + (address - walk->copy.begin), 8);
    uint64_t page = address - address % PAGE;
    if (page != walk->page_address)
        walk->page_address = read_memory(walk->process->pid, page, walk->page, PAGE) == PAGE ? page : 1;
    return page == walk->page_address && memcpy(word, walk->page + address % PAGE, 8);
}

static bool evaluate(struct walk *walk, struct rule rule, const struct registers *registers, uint64_t cfa, uint64_t *value)
{
    if (rule.base > CFA || (rule.base < CFA && !(registers->known >> rule.base & 1)))
        return false;
    *value = (rule.base == CFA ? cfa : registers->value[rule.base]) + (uint64_t)(int64_t)rule.offset;
    return !rule.is_stored || read_word(walk, *value, value);
}

static bool follow(struct walk *walk, struct registers registers, bool is_exact);

#ifdef __x86_64__
/* Tell whether the instruction before an address is a call that can have led to a function. */
static bool follows_call(const struct walk *walk, uint64_t address, const struct mapping *callee, uint64_t function, uint64_t pc)
{
    const struct mapping *mapping = mapping_at(walk->process, address - 1);
    unsigned char code[7], stub[8];
    if (!mapping || !read_code(mapping->binary, in_binary(mapping, address) - sizeof code, code, sizeof code))
        return false;
    if (code[2] == 0xe8) {
        int32_t distance;
        memcpy(&distance, code + 3, sizeof distance);
        uint64_t target = in_binary(mapping, address) + (uint64_t)(int64_t)distance;
        if (mapping->binary == callee->binary && (function ? target == function : in_binary(callee, pc) - target < 65536))
            return true;
        /* An entry of the PLT is an indirect jump, perhaps after endbr64. */
        return read_code(mapping->binary, target, stub, sizeof stub) && memmem(stub, sizeof stub, "\xff\x25", 2);
    }
    for (size_t i = 0; i + 1 < sizeof code; i++)
        if (code[i] == 0xff && (code[i + 1] >> 3 & 7) == 2)
            return true;
    return false;
}

/* /proc gives no frame pointer, and some assembly has no frame information. Then take the first return address
 * on the stack from which the thread's start can be reached. */
static bool scan(struct walk *walk, const struct registers *registers, const struct mapping *mapping, uint64_t function)
{
    int count = walk->count;
    struct registers caller = {.known = 1 << SP | 1 << followed[2]};
    uint64_t begin = registers->value[SP];
    caller.value[followed[2]] = registers->value[followed[2]];
    for (uint64_t at = begin; at < begin + SCAN_BYTES && walk->tries < SCAN_TRIES && read_word(walk, at, &caller.pc); at += 8) {
        if (!follows_call(walk, caller.pc, mapping, function, registers->pc))
            continue;
        caller.value[SP] = at + 8;
        caller.known = 1 << SP;
        if (sites[walk->sites[count - 1]].cfa.base == followed[2] && read_word(walk, at - 8, &caller.value[followed[2]]))
            caller.known |= 1 << followed[2];
        walk->tries++;
        if (follow(walk, caller, false))
            return true;
        walk->count = count;
    }
    return false;
}
#endif

/* Add the sites from here outwards, and tell whether the thread's start was reached. */
static bool follow(struct walk *walk, struct registers registers, bool is_exact)
{
    while (walk->count < MOST_FRAMES) {
        /* A return address may lie in the next line, or the next function. */
        uint64_t address = registers.pc - !is_exact, cfa;
        const struct mapping *mapping = mapping_at(walk->process, address);
        if (!mapping) {
            walk->left_the_mappings |= !walk->tries;
            return false;
        }
        walk->sites[walk->count] = site_at(mapping, address);
        const struct site *site = &sites[walk->sites[walk->count++]];
        if (site->rules[0].base == UNDEFINED)
            return true;
        if (!evaluate(walk, site->cfa, &registers, 0, &cfa)) {
#ifdef __x86_64__
            return dw.is_loaded && scan(walk, &registers, mapping, site->function);
#endif
            return false;
        }
        struct registers caller = {0};
        for (size_t i = 0; i < COUNT(followed); i++)
            caller.known |= (uint64_t)evaluate(walk, site->rules[i], &registers, cfa, &caller.value[followed[i]]) << followed[i];
        caller.pc = caller.value[LINK] & ADDRESS_BITS;
        if (!(caller.known >> LINK & 1) || (caller.pc == registers.pc && caller.value[SP] == registers.value[SP]))
            return false;
        if (!caller.pc)
            return true;
        is_exact = site->is_signal;
        registers = caller;
    }
    return true;
}

/* Each native frame of the interpreter's loop stands for Python's frames up to one that C called. All else of the
 * interpreter is left out. What no such frame stands for goes where the interpreter was entered. */
static int join(const struct walk *walk, const struct python_stack *python, bool is_whole, uint32_t *frames)
{
    int count = 0, taken = 0, outermost = walk->count;
    /* The last is _start, which may be in the interpreter's file. */
    for (int i = 0; is_whole && i < walk->count - 1; i++)
        outermost = sites[walk->sites[i]].is_interpreter ? i : outermost;
    for (int i = 0; i <= walk->count; i++) {
        const struct site *site = i < walk->count ? &sites[walk->sites[i]] : NULL;
        for (bool goes_on = !site || site->runs_python || i == outermost; goes_on && taken < python->count && count < MOST_FRAMES;) {
            goes_on = !site || i == outermost || !python->was_called_from_c[taken];
            frames[count++] = python->frames[taken++];
        }
        for (int n = 0; site && !(site->is_interpreter && python->count) && n < site->frame_count && count < MOST_FRAMES; n++)
            frames[count++] = site->frames[n];
    }
    return count;
}

int unwind(struct process *process, const struct registers *registers, struct stack_copy copy,
           const struct python_stack *python, uint32_t *frames)
{
    static struct walk walk;
    bool is_whole = false;
    if (site_numbers.used > MOST_SITES)
        forget_sites();
    walk.process = process;
    walk.copy = copy;
    walk.page_address = 1;
    do {
        walk.count = walk.tries = walk.left_the_mappings = 0;
        is_whole = registers && follow(&walk, *registers, true);
    } while (walk.left_the_mappings && refresh_mappings(process, 5 * MS));
    return join(&walk, python, is_whole, frames);
}
