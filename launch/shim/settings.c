/* The shim's settings, which are words of the form --NAME=VALUE. */
#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/process.h"
#include "shim.h"

static void add_word(struct words *words, char *word)
{
    if (words->count < MAX_WORDS)
        words->at[words->count++] = word;
}

/* Undoes hpcenergy/wrapper/shim_words.py. */
static char *decoded(const char *text)
{
    char *plain = strdup(text), *end = plain;
    for (; plain && *text; end++) {
        bool is_code = text[0] == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2]);
        *end = is_code ? (char)strtol((char[]){text[1], text[2], 0}, NULL, 16) : *text;
        text += is_code ? 3 : 1;
    }
    if (plain)
        *end = 0;
    return plain;
}

/* Settings with a NUL after each, for srun's --multi-prog file, which has no room for them. */
static void parse_file(const char *path, struct settings *settings)
{
    char *words[4 * MAX_WORDS] = {0};
    FILE *file = fopen(path, "re");
    size_t room = 0;
    for (int i = 0; file && i + 1 < 4 * MAX_WORDS; i++, room = 0) {
        if (getdelim(&words[i], &room, 0, file) <= 0) {
            free(words[i]);
            words[i] = NULL;
            break;
        }
    }
    if (file)
        fclose(file);
    parse_settings(words, settings);
}

/* Tells whether a word is --NAME=..., with dashes for the underscores of a field's name. */
static bool sets_field(const char *word, const char *name)
{
    if (strncmp(word, "--", 2) != 0)
        return false;
    for (word += 2; *name; word++, name++)
        if (*word != (*name == '_' ? '-' : *name))
            return false;
    return *word == '=';
}

static void parse_hook_option(const char *word, const char *value, struct hook_options *options)
{
#define PARSE_NUMBER(name) if (sets_field(word, #name)) options->name = parse_digits(value);
#define PARSE_TEXT(name, bytes) if (sets_field(word, #name)) snprintf(options->name, bytes, "%s", value);
    HOOK_OPTIONS(PARSE_NUMBER, PARSE_TEXT)
}

void parse_settings(char **words, struct settings *settings)
{
    for (; *words && strcmp(*words, "--") != 0; words++) {
        char *value = strchr(*words, '=');
        if (!value || !(value = decoded(value + 1)))
            continue;
#define IS(name) (strncmp(*words, "--" name "=", strlen(name) + 3) == 0)
        uint64_t number = parse_digits(value);
        if (IS("run")) settings->run = value;
        else if (IS("spool")) settings->spool = value;
        else if (IS("beside")) settings->beside = value;
        else if (IS("hook")) settings->hook = value;
        else if (IS("interposer")) add_word(&settings->interposers, value);
        else if (IS("name")) settings->name = value;
        else if (IS("role")) settings->role = value;
        else if (IS("step")) settings->step = value;
        else if (IS("fact")) add_word(&settings->facts, value);
        else if (IS("follower")) settings->follower = value;
        else if (IS("follow")) settings->follow = number;
        else if (IS("from")) parse_file(value, settings);
        else if (IS("launcher")) settings->launcher = value;
        else if (IS("replay")) settings->replay = number;
        else if (IS("replay-exit")) settings->replay_exit = number;
        else if (IS("replay-after-ms")) settings->replay_after_ms = number;
        else if (IS("replay-skip")) add_word(&settings->replay_skips, value);
        else if (IS("replay-end")) settings->replay_end = value;
        else if (IS("whole-lines")) settings->whole_lines = number;
        else if (IS("outputs")) settings->outputs = value;
        else if (IS("preload")) settings->preload = number;
        else if (IS("old-kokkos")) settings->old_kokkos = number;
        else if (IS("search-first")) settings->search_first = number;
        else if (IS("search")) add_word(&settings->search, value);
        else if (IS("sampler")) add_word(&settings->sampler, value);
        else if (IS("sampler-env")) add_word(&settings->sampler_environment, value);
        else parse_hook_option(*words, value, &settings->options);
    }
    settings->program = *words ? words + 1 : words;
}

void share_settings(const struct settings *settings, int folder)
{
    char self[PATH_MAX] = "";
    if (faccessat(folder, SETTINGS_FILE, F_OK, 0) == 0 || readlink("/proc/self/exe", self, sizeof self - 1) < 0)
        return;
    int fd = openat(folder, "new", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    bool is_whole = fd >= 0 && dprintf(fd, "%s%c", self, 0) > 0;
    for (char **words = settings->words + 1; is_whole && words + 1 < settings->program; words++)
        if (!(IS("launcher") || IS("search") || IS("search-first") || IS("name") || IS("role") || IS("fact")))
            is_whole = dprintf(fd, "%s%c", *words, 0) > 0;
    if (fd >= 0 && close(fd) == 0 && is_whole)
        renameat(folder, "new", folder, SETTINGS_FILE);
}
