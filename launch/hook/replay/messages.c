/* What a replay tells the user while the job runs, and the names that it uses for that. */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../common/ask.h"
#include "replay.h"

/* The Kokkos label, or else the demangled name if the program has the C++ library. The caller frees it. */
static char *full_name(const char *symbol, uint32_t path)
{
    enum kind kind = rank->paths[path].kind;
    if (path && kind >= PARALLEL_FOR && kind <= DEEP_COPY)
        return strdup(rank->text + rank->paths[path].text);
    void *library = strncmp(symbol, "_Z", 2) == 0 ? dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD) : NULL;
    char *(*demangle)(const char *, char *, size_t *, int *) = library ? dlsym(library, "__cxa_demangle") : NULL;
    char *name = demangle ? demangle(symbol, NULL, NULL, NULL) : NULL;
    return name ? name : strdup(symbol);
}

/* It stops before anything that a terminal or a shell's quotes would act on, so it also serves for --replay-skip. */
struct kernel_name name_for_people(const char *symbol, uint32_t path)
{
    struct kernel_name name = {""};
    char *full = full_name(symbol, path);
    const char *text = !full ? symbol : strncmp(full, "void ", 5) == 0 ? full + 5 : full;
    size_t length = 0;
    for (; length + 1 < sizeof name.text && text[length] >= ' ' && text[length] <= '~' && text[length] != '\''; length++)
        name.text[length] = text[length];
    if (!length)
        snprintf(name.text, sizeof name.text, "%s", symbol);
    free(full);
    return name;
}

bool is_skipped(const char *symbol, uint32_t path)
{
    char *name = *rank->replay.skips ? full_name(symbol, path) : NULL, skips[sizeof rank->replay.skips + 1] = "";
    memcpy(skips, rank->replay.skips, sizeof rank->replay.skips);
    bool is_named = false;
    for (char *rest = skips, *text; name && (text = strsep(&rest, "\n"));)
        is_named |= *text && (strstr(name, text) || strstr(symbol, text));
    free(name);
    return is_named;
}

void say(const char *format, ...)
{
    char line[768] = "hpcenergy: ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + strlen(line), sizeof line - strlen(line) - 1, format, arguments);
    va_end(arguments);
    strcat(line, "\n");
    write_without_signal(STDERR_FILENO, line, strlen(line));
}
