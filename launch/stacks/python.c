/* The frames of CPython 3.9 to 3.14, read while the interpreter runs on.
 *
 * A frame can change under the read, so each object's type is checked before any text is taken from it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/process.h"
#include "../common/rank_file.h"
#include "stacks.h"

/* Offsets in bytes, from the headers of each version. They are the same on all 64-bit Linux. */
static const struct layout {
    /* _PyRuntimeState, PyInterpreterState and PyThreadState. From 3.13 on, _PyRuntime holds them, at these places. */
    uint32_t interpreters, next_interpreter, threads, frame, pthread;
    /* _PyCFrame, where the thread's frame is one of those; else -1. */
    int32_t current;
    /* A frame. `entry` is the flag of 3.11, and later the owner. */
    uint32_t back, code, instruction, entry;
    /* PyCodeObject, and the size of PyASCIIObject. */
    uint32_t file, name, first_line, lines, bytecode, ascii;
} layouts[] = {
    {32, 0, 8, 24, 176, -1, 24, 32, 104, 0, 104, 112, 40, 120, 0, 48},
    {32, 0, 8, 24, 176, -1, 24, 32, 96, 0, 104, 112, 40, 120, 0, 48},
    {40, 0, 16, 56, 152, 8, 48, 32, 56, 68, 112, 128, 72, 136, 184, 48},
    {40, 0, 72, 56, 136, 0, 8, 0, 56, 70, 112, 128, 68, 136, 192, 40},
    {40, 64, 72, 184, 192, -1, 8, 0, 56, 70, 112, 128, 68, 136, 200, 40},
    {40, 64, 72, 208, 216, -1, 8, 0, 56, 74, 112, 128, 68, 136, 208, 40},
};
enum { FIRST_MINOR = 9, TYPE = 8, SIZE = 16, BYTES = 32, STRING_STATE = 32, NEXT_THREAD = 8, FREE_THREADED = 16, OWNED_BY_C = 3 };
/* Where glibc keeps a thread's number, from its pthread_t on. */
#ifdef __aarch64__
enum { PTHREAD_TID = 208 };
#else
enum { PTHREAD_TID = 720 };
#endif
enum { MOST_THREADS = 1024, HELD_UP_NS = 30000, MOST_KNOWN = 100000 };

struct python { pid_t pid; int minor; struct layout at; uint64_t runtime, code_type, string_type; };

static uint64_t word_at(const struct python *python, uint64_t address)
{
    uint64_t word;
    return address >= 4096 && read_memory(python->pid, address, &word, 8) == 8 ? word : 0;
}

static uint64_t word_in(const unsigned char *object, size_t offset)
{
    uint64_t word;
    memcpy(&word, object + offset, sizeof word);
    return word;
}

bool is_interpreter(const struct binary *binary)
{
    return strncmp(binary->name, "python", 6) == 0 || strncmp(binary->name, "libpython3", 10) == 0;
}

/* All ranks have one interpreter, so the last answer is kept. */
static const uint64_t *variables_of(const struct binary *binary)
{
    static const char *const names[] = {"_PyRuntime", "PyCode_Type", "PyUnicode_Type", "Py_Version"};
    static struct { uint64_t number, addresses[COUNT(names)]; } known[8];
    __auto_type one = &known[binary->number % COUNT(known)];
    if (one->number != binary->number)
        find_variables(binary, names, one->addresses, COUNT(names));
    one->number = binary->number;
    return one->addresses;
}

struct python *find_python(const struct process *process)
{
    for (const struct mapping *mapping = process->mappings; mapping < process->mappings + process->mapping_count; mapping++) {
        if (!is_interpreter(mapping->binary))
            continue;
        const uint64_t *found = variables_of(mapping_at(process, mapping->begin)->binary);
        const struct segment *code = mapping->binary->segments;
        if (!found[0])
            continue;
        uint64_t bias = mapping->begin - mapping->offset + code->offset - code->address;
        struct python python = {process->pid, 0, {0}, bias + found[0], bias + found[1], bias + found[2]};
        const char *version = strstr(mapping->binary->name, "python3.");
        python.minor = found[3] ? (int)(word_at(&python, bias + found[3]) >> 16 & 255) : version ? (int)parse_digits(version + 8) : 0;
        if (python.minor < FIRST_MINOR || python.minor >= FIRST_MINOR + (int)COUNT(layouts) ||
            (python.minor >= 13 && word_at(&python, python.runtime + FREE_THREADED))) {
            if (python.minor)
                report_missing("python", mapping->binary->name);
            return NULL;
        }
        python.at = layouts[python.minor - FIRST_MINOR];
        uint32_t *published[] = {&python.at.interpreters, &python.at.next_interpreter, &python.at.threads, &python.at.frame, &python.at.pthread};
        for (size_t i = 0; python.minor >= 13 && i < COUNT(published); i++)
            *published[i] = (uint32_t)word_at(&python, python.runtime + *published[i]);
        return memcpy(grown(NULL, 0, sizeof python), &python, sizeof python);
    }
    return NULL;
}

static pid_t inner_tid(const struct thread *thread)
{
    char status[4096];
    int fd = open_task_file(thread->process->pid, thread->tid, "status");
    read_text(fd, status, sizeof status);
    close(fd);
    char *line = strstr(status, "\nNSpid:"), *end = line ? strchr(line + 1, '\n') : NULL;
    return end ? (pid_t)parse_digits((char *)memrchr(status, '\t', (size_t)(end - status)) + 1) : thread->tid;
}

static bool is_its_state(const struct python *python, const struct thread *thread, uint64_t state)
{
    uint64_t pthread = state ? word_at(python, state + python->at.pthread) : 0;
    return pthread && (pid_t)word_at(python, pthread + PTHREAD_TID) == thread->inner_tid;
}

static uint64_t state_of(const struct python *python, struct thread *thread)
{
    thread->inner_tid = thread->inner_tid ? thread->inner_tid : inner_tid(thread);
    if (is_its_state(python, thread, thread->python_state))
        return thread->python_state;
    int steps = 0;
    for (uint64_t interpreter = word_at(python, python->runtime + python->at.interpreters); interpreter && steps++ < MOST_THREADS;
         interpreter = word_at(python, interpreter + python->at.next_interpreter))
        for (uint64_t state = word_at(python, interpreter + python->at.threads); state && steps++ < MOST_THREADS;
             state = word_at(python, state + NEXT_THREAD))
            if (is_its_state(python, thread, state))
                return thread->python_state = state;
    return thread->python_state = 0;
}

/* Read a str as UTF-8. */
static bool read_string(const struct python *python, uint64_t address, char *to)
{
    unsigned char head[40], data[NAME_BYTES] = {0};
    if (read_memory(python->pid, address, head, sizeof head) != sizeof head || word_in(head, TYPE) != python->string_type)
        return false;
    size_t width = head[STRING_STATE] >> 2 & 7, length = word_in(head, SIZE);
    bool is_compact = head[STRING_STATE] >> 5 & 1, is_ascii = head[STRING_STATE] >> 6 & 1;
    length = length < NAME_BYTES / 4 ? length : NAME_BYTES / 4 - 1;
    address += python->at.ascii + (is_ascii ? 0 : python->minor < 12 ? 24 : 16);
    if (!is_compact || width > 4 || read_memory(python->pid, address, data, length * width) < 0)
        return false;
    for (size_t i = 0; i < length; i++) {
        uint32_t point = 0;
        memcpy(&point, data + i * width, width);
        int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
        *to++ = (char)(more ? 0xff80 >> more | point >> 6 * more : point);
        while (more--)
            *to++ = (char)(0x80 | (point >> 6 * more & 63));
    }
    *to = 0;
    return true;
}

/* Decode a table of lines up to an offset in the bytecode. The formats are in CPython's lnotab_notes.txt and
 * InternalDocs/code_objects.md. */
static int line_at(int minor, const unsigned char *table, const unsigned char *end, int line, int64_t offset)
{
    while (table < end && offset >= 0) {
        if (minor < 11) {
            offset -= table[0];
            bool counts = minor == 9 ? offset >= 0 : table[1] != 0x80;
            line += counts ? (signed char)table[1] : 0;
            table += 2;
            continue;
        }
        int form = *table >> 3 & 15;
        offset -= 2 * ((*table++ & 7) + 1);
        if (form == 13 || form == 14) {
            unsigned value = 0;
            for (int n = 0; n < 5 && (!n || table[n - 1] & 64); n++)
                value |= (table[n] & 63u) << 6 * n;
            line += value & 1 ? -(int)(value >> 1) : (int)(value >> 1);
        } else if (form >= 10 && form <= 12) {
            line += form - 10;
        }
        while (table < end && *table < 0x80)
            table++;
    }
    return line;
}

static uint32_t frame_of(const struct python *python, uint64_t address, int64_t offset)
{
    static struct map known;
    const struct layout *at = &python->at;
    unsigned char code[144];
    if (read_memory(python->pid, address, code, at->lines + 8) != at->lines + 8 || word_in(code, TYPE) != python->code_type)
        return 0;
    int first_line = (int)word_in(code, at->first_line);
    uint64_t parts[] = {(uint64_t)python->pid, address, word_in(code, at->name), word_in(code, at->file), word_in(code, at->lines),
                        (uint64_t)first_line, (uint64_t)offset}, key = 0;
    for (size_t i = 0; i < COUNT(parts); i++)
        key = mix(key, parts[i]);
    if (known.used > MOST_KNOWN)
        map_clear(&known);
    uint32_t *frame = map_at(&known, key);
    char name[NAME_BYTES], file[NAME_BYTES];
    if (*frame || !read_string(python, parts[2], name) || !read_string(python, parts[3], file))
        return *frame;
    uint64_t bytes = word_at(python, parts[4] + SIZE);
    unsigned char *table = bytes < 4 << 20 ? calloc(bytes + 8, 1) : NULL;
    bool has_table = table && read_memory(python->pid, parts[4] + BYTES, table, bytes) == (ssize_t)bytes;
    int line = has_table ? line_at(python->minor, table, table + bytes, first_line, offset) : 0;
    free(table);
    return *frame = frame_number(name, "Python", file, line, NULL, 0);
}

/* A read waits while the process unmaps memory, as when a function returns and frees its arrays. Other frames then
 * take the places of those that were being read, so `was_held_up` says that the stack may never have existed. */
static bool read_frames(const struct python *python, uint64_t state, struct python_stack *stack, bool *was_held_up)
{
    const struct layout *at = &python->at;
    int64_t read_ns = now_ns();
    uint64_t address = word_at(python, state + at->frame);
    address = at->current < 0 || !address ? address : word_at(python, address + (uint64_t)at->current);
    ssize_t bytes = at->entry ? at->entry + 1 : at->instruction + 4;
    unsigned char frame[120];
    stack->count = 0;
    for (int steps = 0; address && stack->count < MOST_FRAMES; address = word_in(frame, at->back)) {
        if (++steps > 2 * MOST_FRAMES || read_memory(python->pid, address, frame, (size_t)bytes) != bytes)
            return false;
        int64_t before_ns = read_ns;
        *was_held_up |= (read_ns = now_ns()) - before_ns > HELD_UP_NS;
        if (python->minor >= 12 && frame[at->entry] >= OWNED_BY_C) {
            stack->was_called_from_c[stack->count ? stack->count - 1 : 0] = true;
            continue;
        }
        uint64_t code = word_in(frame, at->code) & ~UINT64_C(7), instruction = word_in(frame, at->instruction);
        int64_t offset = python->minor < 11 ? (int32_t)instruction * (python->minor - 8) : (int64_t)(instruction - code - at->bytecode);
        if (!(stack->frames[stack->count] = frame_of(python, code, offset)))
            return false;
        stack->was_called_from_c[stack->count++] = python->minor < 11 || (python->minor == 11 && frame[at->entry]);
    }
    return true;
}

void read_python_stack(struct thread *thread, struct python_stack *stack)
{
    const struct python *python = thread->process->python;
    uint64_t state = python ? state_of(python, thread) : 0;
    for (int tries_left = 3; state && tries_left--;) {
        bool was_held_up = false;
        if (read_frames(python, state, stack, &was_held_up) && !(was_held_up && tries_left))
            return;
    }
    stack->count = 0;
}
