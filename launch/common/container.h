/* Programs that start a container, in which the hook's path and the rank's file may not exist.
 *
 * Nothing is preloaded there: an unseen path would print a loader error on every rank, and a glibc
 * library kills a musl program. Kokkos, NVTX and the annotations load the hook by its variables.
 */
#ifndef HPCENERGY_CONTAINER_H
#define HPCENERGY_CONTAINER_H

/* The runtime's name, or NULL if this program is none. */
const char *container_runtime(const char *program);

/* Change the environment for this runtime, and bind the hook in where that is known to be safe.
 * Returns the command to run. */
char **arrange_container(char **command);
/* Take the hook out of every variable that would load it, and name the user's own tools again. */
void stop_naming_the_hook(void);

#endif
