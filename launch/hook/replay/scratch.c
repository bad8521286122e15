/* Memory that a graph allocates for itself, as cuBLAS does in a capture. It is there only while the graph runs,
 * so in a replay memory of our own stands in for it. */
#include <stdlib.h>

#include "replay.h"

struct scratch {
    uint64_t address, own;
    size_t bytes;
    struct scratch *next;
};

/* A graph uses one address again and again. */
static struct scratch *scratch_for(struct scratch **all, const struct fill_node *allocation)
{
    for (struct scratch *one = *all; one; one = one->next)
        if (one->address == allocation->address && one->bytes == allocation->width)
            return one;
    struct scratch found = {allocation->address, 0, allocation->width, *all}, *added = malloc(sizeof *added);
    if (!added || driver.cuMemAlloc_v2(&found.own, found.bytes) != 0)
        return free(added), NULL;
    *added = found;
    return *all = added;
}

static void move_word(uint64_t *word, const struct scratch *scratch)
{
    if (*word - scratch->address < scratch->bytes)
        *word += scratch->own - scratch->address;
}

/* Others may use the operation too, so we change a copy. */
static bool move_addresses(struct operation **place, const struct scratch *scratch)
{
    bool is_kernel = (*place)->type == KERNEL_NODE;
    if ((*place)->type > FILL_NODE || (!is_kernel && (*place)->data_bytes))
        return true;
    struct operation *moved = keep(*place, 0);
    if (!moved)
        return false;
    for (size_t i = 0; i < moved->data_bytes / 8; i++)
        move_word(&moved->data[i], scratch);
    if (moved->type == FILL_NODE)
        move_word(&moved->fill.address, scratch);
    if (moved->type == COPY_NODE)
        move_word(&moved->copy.from.device, scratch), move_word(&moved->copy.to.device, scratch);
    let_go(*place);
    *place = moved;
    return true;
}

struct scratch *give_scratch(struct sequence *operations)
{
    struct scratch *all = NULL;
    for (size_t first = 0; first < operations->count; first++) {
        if (operations->at[first]->type != ALLOCATION_NODE)
            continue;
        const struct scratch *scratch = scratch_for(&all, &operations->at[first]->fill);
        for (size_t i = first + 1; i < operations->count; i++) {
            if (scratch && operations->at[i]->type == FREE_NODE && operations->at[i]->fill.address == scratch->address)
                break;
            if (!scratch || !move_addresses(&operations->at[i], scratch))
                operations->count = i;
        }
    }
    return all;
}

void free_scratch(struct scratch *scratch)
{
    for (struct scratch *next; scratch; scratch = next) {
        next = scratch->next;
        driver.cuMemFree_v2(scratch->own);
        free(scratch);
    }
}
