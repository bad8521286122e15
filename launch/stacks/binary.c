/* The symbols of an ELF file, and where its debug information is. Only this machine's files are searched.
 *
 * Files are read and not mapped, so a large symbol table takes little of the job's memory.
 */
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "stacks.h"

/* Of all binaries together. One that does not fit is a row under its own name. */
enum { MOST_SYMBOLS = 1 << 20 };
static size_t all_symbols;

struct libdw dw;

void load_libdw(void)
{
    void *library = dlopen("libdw.so.1", RTLD_LAZY);
    dw.is_loaded = library;
#define LOAD(result, name, parameters) dw.is_loaded = dw.is_loaded && (dw.name = dlsym(library, #name));
    LIBDW_FUNCTIONS(LOAD)
    dw.is_loaded = dw.is_loaded && dw.elf_version(EV_ONE);
}

static bool read_at(int fd, uint64_t offset, void *to, size_t bytes)
{
    return pread(fd, to, bytes, (off_t)offset) == (ssize_t)bytes;
}

static void read_name(int fd, uint64_t offset, char *to, size_t room)
{
    ssize_t length = pread(fd, to, room - 1, (off_t)offset);
    to[length > 0 ? length : 0] = 0;
}

struct sections {
    struct symbol_table all, exported;
    uint64_t debug_bytes;
    bool has_lines;
    char build_id[80], debug_link[NAME_MAX];
};

static void read_section(int fd, const Elf64_Ehdr *header, const Elf64_Shdr *section, const char *name,
                         struct sections *found)
{
    Elf64_Shdr names;
    Elf64_Chdr packed;
    struct { Elf64_Nhdr head; char owner[4]; unsigned char id[32]; } note;
    if (section->sh_type == SHT_SYMTAB || section->sh_type == SHT_DYNSYM) {
        if (read_at(fd, header->e_shoff + section->sh_link * sizeof names, &names, sizeof names))
            *(section->sh_type == SHT_SYMTAB ? &found->all : &found->exported) =
                (struct symbol_table){fd, section->sh_offset, section->sh_size, names.sh_offset};
    } else if (strncmp(name, ".debug_", 7) == 0) {
        bool is_packed = section->sh_flags & SHF_COMPRESSED && read_at(fd, section->sh_offset, &packed, sizeof packed);
        found->debug_bytes += is_packed ? packed.ch_size : section->sh_size;
        found->has_lines |= strcmp(name, ".debug_line") == 0;
    } else if (strcmp(name, ".gnu_debuglink") == 0) {
        read_name(fd, section->sh_offset, found->debug_link, sizeof found->debug_link);
    } else if (strcmp(name, ".note.gnu.build-id") == 0 && read_at(fd, section->sh_offset, &note, sizeof note)) {
        for (size_t i = 0; i < note.head.n_descsz && i < sizeof note.id; i++)
            sprintf(found->build_id + 2 * i, "%02x", note.id[i]);
    }
}

static bool read_sections(int fd, Elf64_Ehdr *header, struct sections *found)
{
    struct stat status;
    Elf64_Shdr section, names;
    *found = (struct sections){0};
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode) || !read_at(fd, 0, header, sizeof *header) ||
        memcmp(header->e_ident, ELFMAG, SELFMAG) != 0 || header->e_ident[EI_CLASS] != ELFCLASS64)
        return false;
    bool has_names = read_at(fd, header->e_shoff + header->e_shstrndx * sizeof names, &names, sizeof names);
    for (size_t i = 0; has_names && i < header->e_shnum; i++) {
        char name[24];
        if (!read_at(fd, header->e_shoff + i * sizeof section, &section, sizeof section))
            break;
        read_name(fd, names.sh_offset + section.sh_name, name, sizeof name);
        read_section(fd, header, &section, name, found);
    }
    if (!*found->build_id)
        sprintf(found->build_id, "%lld-%lld", (long long)status.st_size, (long long)status.st_mtime);
    return true;
}

/* Try the places in which gdb looks. Returns the file, or -1. */
static int open_debug_file(const struct binary *binary, const char *root, const char *link, struct sections *found)
{
    char paths[3][2 * PATH_MAX];
    int folder = (int)(binary->name - binary->path);
    snprintf(paths[0], sizeof *paths, "%s/usr/lib/debug/.build-id/%.2s/%s.debug", root, binary->identity, binary->identity + 2);
    snprintf(paths[1], sizeof *paths, "%s%.*s%s", root, folder, binary->path, link);
    snprintf(paths[2], sizeof *paths, "%s%.*s.debug/%s", root, folder, binary->path, link);
    for (size_t i = 0; *link && i < COUNT(paths); i++) {
        Elf64_Ehdr header;
        int fd = open(paths[i], O_RDONLY | O_NONBLOCK);
        if (read_sections(fd, &header, found) && found->has_lines && strcmp(found->build_id, binary->identity) == 0)
            return fd;
        close(fd);
    }
    return -1;
}

void binary_open(struct binary *binary, int fd, const char *root)
{
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    struct sections own, apart;
    binary->is_open = true;
    binary->fd = fd;
    binary->debug_fd = -1;
    if (!read_sections(fd, &header, &own))
        return;
    strcpy(binary->identity, own.build_id);
    for (size_t i = 0, count = 0; i < header.e_phnum && count < COUNT(binary->segments); i++)
        if (read_at(fd, header.e_phoff + i * sizeof segment, &segment, sizeof segment) && segment.p_type == PT_LOAD &&
            segment.p_flags & PF_X)
            binary->segments[count++] = (struct segment){segment.p_offset, segment.p_vaddr, segment.p_filesz};
    binary->debug_fd = own.has_lines ? dup(fd) : open_debug_file(binary, root, own.debug_link, &apart);
    const struct sections *debug = own.has_lines || binary->debug_fd < 0 ? &own : &apart;
    binary->debug_bytes = debug->has_lines ? debug->debug_bytes : 0;
    binary->table = debug->all.bytes ? debug->all : own.exported;
    if (dw.is_loaded && (binary->elf = dw.elf_begin(fd, ELF_C_READ_MMAP, NULL)))
        binary->cfi = dw.dwarf_getcfi_elf(binary->elf);
}

void binary_shrink(struct binary *binary)
{
    size_t bytes;
    char *image = binary->elf ? dw.elf_rawfile(binary->elf, &bytes) : NULL;
    if (binary->cfi) {
        dw.dwarf_cfi_end(binary->cfi);
        binary->cfi = dw.dwarf_getcfi_elf(binary->elf);
    }
    if (binary->dwarf)
        dw.dwarf_end(binary->dwarf);
    binary->dwarf = NULL;
    /* libelf reads a file that it cannot map, and then the address is not that of a page. */
    if (image)
        madvise(image, bytes, MADV_DONTNEED);
}

void binary_close(struct binary *binary)
{
    if (!binary->is_open)
        return;
    if (binary->dwarf)
        dw.dwarf_end(binary->dwarf);
    if (binary->cfi)
        dw.dwarf_cfi_end(binary->cfi);
    if (binary->elf)
        dw.elf_end(binary->elf);
    close(binary->fd);
    close(binary->debug_fd);
    all_symbols -= binary->symbol_count;
    free(binary->symbols);
}

uint64_t address_of_offset(const struct binary *binary, uint64_t offset)
{
    for (const struct segment *one = binary->segments; one < binary->segments + COUNT(binary->segments); one++)
        if (offset - one->offset < one->bytes)
            return offset - one->offset + one->address;
    return 0;
}

bool read_code(const struct binary *binary, uint64_t address, void *to, size_t bytes)
{
    for (const struct segment *one = binary->segments; one < binary->segments + COUNT(binary->segments); one++)
        if (address - one->address < one->bytes)
            return read_at(binary->fd, address - one->address + one->offset, to, bytes);
    return false;
}

static Elf64_Sym piece[2048];

/* Read the symbols from the nth on into `piece`, and count them. */
static size_t read_piece(const struct symbol_table *table, size_t first)
{
    size_t left = table->bytes / sizeof *piece - first, count = left < COUNT(piece) ? left : COUNT(piece);
    return read_at(table->fd, table->offset + first * sizeof *piece, piece, count * sizeof *piece) ? count : 0;
}

static int by_address(const void *one, const void *other)
{
    uint64_t first = ((const struct symbol *)one)->address, second = ((const struct symbol *)other)->address;
    return (first > second) - (first < second);
}

static void index_symbols(struct binary *binary)
{
    binary->is_indexed = true;
    for (size_t first = 0, count; (count = read_piece(&binary->table, first)); first += count) {
        for (const Elf64_Sym *one = piece; one < piece + count && all_symbols < MOST_SYMBOLS; one++) {
            if (ELF64_ST_TYPE(one->st_info) != STT_FUNC || !one->st_shndx || !one->st_size)
                continue;
            binary->symbols = grown(binary->symbols, binary->symbol_count, sizeof *binary->symbols);
            binary->symbols[binary->symbol_count++] = (struct symbol){one->st_value, (uint32_t)one->st_size, one->st_name};
            all_symbols++;
        }
    }
    if (binary->symbols)
        qsort(binary->symbols, binary->symbol_count, sizeof *binary->symbols, by_address);
}

/* Of a function's several names, that which programs call has the fewest underscores in front, and is short. */
static size_t oddness(const char *name) { return strspn(name, "_") * NAME_BYTES + strlen(name); }

uint64_t function_at(struct binary *binary, uint64_t address, char name[NAME_BYTES])
{
    if (!binary->is_indexed)
        index_symbols(binary);
    size_t after = 0;
    for (size_t end = binary->symbol_count; after < end;) {
        size_t middle = (after + end) / 2;
        *(binary->symbols[middle].address <= address ? &after : &end) = middle + (binary->symbols[middle].address <= address);
    }
    *name = 0;
    uint64_t start = after ? binary->symbols[after - 1].address : 0;
    for (size_t i = after; i-- && after - i <= 16 && binary->symbols[i].address == start;) {
        char alias[NAME_BYTES];
        read_name(binary->table.fd, binary->table.names + binary->symbols[i].name, alias, sizeof alias);
        if (address - start < binary->symbols[i].bytes && (!*name || oddness(alias) < oddness(name)))
            strcpy(name, alias);
    }
    return *name ? start : 0;
}

void find_variables(const struct binary *binary, const char *const *names, uint64_t *addresses, size_t wanted)
{
    memset(addresses, 0, wanted * sizeof *addresses);
    Elf64_Ehdr header;
    struct sections sections;
    if (!read_sections(binary->fd, &header, &sections))
        return;
    for (size_t first = 0, count; (count = read_piece(&sections.exported, first)); first += count) {
        for (const Elf64_Sym *one = piece; one < piece + count; one++) {
            char name[32];
            if (ELF64_ST_TYPE(one->st_info) != STT_OBJECT || !one->st_shndx)
                continue;
            read_name(binary->fd, sections.exported.names + one->st_name, name, sizeof name);
            for (size_t i = 0; i < wanted; i++)
                addresses[i] = strcmp(name, names[i]) == 0 ? one->st_value : addresses[i];
        }
    }
}
