/* The part of elfutils' libdw that we call. It is loaded at run time, so that building needs no headers. */
#ifndef HPCENERGY_LIBDW_H
#define HPCENERGY_LIBDW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { void *private[4]; } Dwarf_Die;
typedef struct { void *private[3]; } Dwarf_Attribute;
typedef struct { uint8_t atom; uint64_t number, number2, offset; } Dwarf_Op;

enum { EV_ONE = 1, ELF_C_READ_MMAP = 8, DWARF_C_READ = 0 };
enum { DW_TAG_inlined_subroutine = 0x1d };
enum { DW_AT_name = 0x03, DW_AT_comp_dir = 0x1b, DW_AT_call_file = 0x58, DW_AT_call_line = 0x59, DW_AT_linkage_name = 0x6e };
enum { DW_OP_deref = 0x06, DW_OP_plus_uconst = 0x23, DW_OP_breg0 = 0x70, DW_OP_regx = 0x90, DW_OP_bregx = 0x92,
       DW_OP_call_frame_cfa = 0x9c, DW_OP_stack_value = 0x9f };

#define LIBDW_FUNCTIONS(X) \
    X(unsigned, elf_version, (unsigned)) \
    X(void *, elf_begin, (int, int, void *)) \
    X(char *, elf_rawfile, (void *, size_t *)) \
    X(int, elf_end, (void *)) \
    X(void *, dwarf_getcfi_elf, (void *)) \
    X(int, dwarf_cfi_end, (void *)) \
    X(int, dwarf_cfi_addrframe, (void *, uint64_t, void **)) \
    X(int, dwarf_frame_info, (void *, uint64_t *, uint64_t *, bool *)) \
    X(int, dwarf_frame_cfa, (void *, Dwarf_Op **, size_t *)) \
    X(int, dwarf_frame_register, (void *, int, Dwarf_Op *, Dwarf_Op **, size_t *)) \
    X(void *, dwarf_begin, (int, int)) \
    X(int, dwarf_end, (void *)) \
    X(int, dwarf_nextcu, (void *, uint64_t, uint64_t *, size_t *, void *, void *, void *)) \
    X(Dwarf_Die *, dwarf_offdie, (void *, uint64_t, Dwarf_Die *)) \
    X(int, dwarf_child, (Dwarf_Die *, Dwarf_Die *)) \
    X(int, dwarf_siblingof, (Dwarf_Die *, Dwarf_Die *)) \
    X(int, dwarf_tag, (Dwarf_Die *)) \
    X(ptrdiff_t, dwarf_ranges, (Dwarf_Die *, ptrdiff_t, uint64_t *, uint64_t *, uint64_t *)) \
    X(Dwarf_Attribute *, dwarf_attr_integrate, (Dwarf_Die *, unsigned, Dwarf_Attribute *)) \
    X(int, dwarf_formudata, (Dwarf_Attribute *, uint64_t *)) \
    X(const char *, dwarf_formstring, (Dwarf_Attribute *)) \
    X(int, dwarf_getsrcfiles, (Dwarf_Die *, void **, size_t *)) \
    X(const char *, dwarf_filesrc, (void *, size_t, void *, void *)) \
    X(void *, dwarf_getsrc_die, (Dwarf_Die *, uint64_t)) \
    X(const char *, dwarf_linesrc, (void *, void *, void *)) \
    X(int, dwarf_lineno, (void *, int *))

#define DECLARE(result, name, parameters) result(*name) parameters;
extern struct libdw { bool is_loaded; LIBDW_FUNCTIONS(DECLARE) } dw;
#undef DECLARE

void load_libdw(void);

#endif
