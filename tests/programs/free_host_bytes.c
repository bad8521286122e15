/* free_host_bytes ROOT: prints what a replay may take of the host's memory, by the files under that folder. */
#include <stdio.h>

size_t free_host_bytes(const char *root);

int main(int count, char **words) { return count != 2 || printf("%zu\n", free_host_bytes(words[1])) < 0; }
