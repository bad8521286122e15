/* The operations of the program's CUDA graphs, in an order in which they can run one by one.
 *
 * The driver cannot be asked what an executable graph holds, and the graph that it was made from may be gone.
 * So we copy the nodes as it is made, and follow every later change. The program's graphs are only read.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "replay.h"

/* A child graph's node is followed by its descendants. A node that only orders others, or calls the host, has no operation. */
struct node {
    void *handle;
    struct operation *operation;
    size_t descendants;
    bool is_disabled, cannot_run;
};

struct nodes {
    struct node *at;
    size_t count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct graph {
    void *executable;
    struct nodes nodes;
    struct graph *next;
} *graphs;

static int by_first(const void *one, const void *other) { return (*(char *const *)one > *(char *const *)other) - (*(char *const *)one < *(char *const *)other); }

/* Each node after those that it depends on, and a chain in one piece. NULL if the driver does not tell. */
static void **in_order(void *graph, size_t *count)
{
    struct vertex {
        void *handle;
        size_t waiting, first_edge; /* edges are numbered from 1 */
    };
    size_t edges = 0, done = 0, ready = 0;
    if (driver.cuGraphGetNodes(graph, NULL, count) != 0 || driver.cuGraphGetEdges_v2(graph, NULL, NULL, NULL, &edges) != 0)
        return NULL;
    void **order = calloc(2 * *count + 2 * edges + 1, sizeof *order);
    uint64_t *next_edge = calloc(edges + 1, sizeof *next_edge);
    struct vertex *vertices = calloc(*count + 1, sizeof *vertices);
    if (order && next_edge && vertices && *count && driver.cuGraphGetNodes(graph, order, count) == 0) {
        void **stack = order + *count, **from = stack + *count, **to = from + edges;
        bool has_edges = !edges || driver.cuGraphGetEdges_v2(graph, from, to, next_edge, &edges) == 0;
        for (size_t i = 0; i < *count; i++)
            vertices[i].handle = order[i];
        qsort(vertices, *count, sizeof *vertices, by_first);
#define VERTEX(handle) ((struct vertex *)bsearch(&(handle), vertices, *count, sizeof *vertices, by_first))
        for (size_t i = 0; has_edges && i < edges; i++) {
            next_edge[i] = VERTEX(from[i])->first_edge;
            VERTEX(from[i])->first_edge = i + 1;
            VERTEX(to[i])->waiting++;
        }
        for (size_t i = *count; has_edges && i--;)
            if (!VERTEX(order[i])->waiting)
                stack[ready++] = order[i];
        for (; ready; done++) {
            order[done] = stack[--ready];
            for (size_t edge = VERTEX(order[done])->first_edge; edge; edge = next_edge[edge - 1])
                if (--VERTEX(to[edge - 1])->waiting == 0)
                    stack[ready++] = to[edge - 1];
        }
    }
    free(vertices), free(next_edge);
    return done == *count ? order : (free(order), NULL);
}

static void set_kernel(struct operation *operation, const struct kernel_node *node)
{
    struct kernel_launch *kernel = &operation->kernel;
    kernel->function = node->function ? node->function : node->kernel;
    kernel->shape = node->shape, kernel->arguments = node->arguments, kernel->extra = node->extra;
    operation->context = node->function ? NULL : node->context;
    operation->blocks = blocks_of(node->shape.grid);
    if (driver.cuFuncGetName(&operation->symbol, kernel->function) != 0 && driver.cuKernelGetName(&operation->symbol, kernel->function) != 0)
        operation->symbol = "";
    operation->name = hash(operation->symbol, strlen(operation->symbol));
}

/* False if the GPU itself may change the node, which we would not see. */
static bool read_attributes(void *handle, struct kernel_launch *kernel)
{
    static const int ids[] = {ACCESS_WINDOW, COOPERATIVE, CLUSTER_SHAPE, CLUSTER_POLICY, PREFERRED_CLUSTER_SHAPE, DEVICE_UPDATABLE};
    for (const int *id = ids; id < ids + sizeof ids / sizeof *ids; id++) {
        struct launch_attribute attribute = {*id, {0}};
        if (driver.cuGraphKernelNodeGetAttribute(handle, *id, attribute.value) != 0 || !attribute.value[0])
            continue;
        if (*id == DEVICE_UPDATABLE)
            return false;
        kernel->attributes[kernel->attribute_count++] = attribute;
    }
    return true;
}

static struct operation *read_operation(void *handle, int type)
{
    struct operation operation = {.type = (enum node_type)type};
    struct kernel_node kernel = {0};
    struct allocation_node allocation = {0};
    int error = type == KERNEL_NODE       ? driver.cuGraphKernelNodeGetParams_v2(handle, &kernel) || !read_attributes(handle, &operation.kernel)
                : type == COPY_NODE       ? driver.cuGraphMemcpyNodeGetParams(handle, &operation.copy)
                : type == FILL_NODE       ? driver.cuGraphMemsetNodeGetParams(handle, &operation.fill)
                : type == ALLOCATION_NODE ? driver.cuGraphMemAllocNodeGetParams(handle, &allocation)
                                          : type != FREE_NODE || driver.cuGraphMemFreeNodeGetParams(handle, &allocation.address);
    if (error)
        return NULL;
    if (type == KERNEL_NODE)
        set_kernel(&operation, &kernel);
    if (type >= ALLOCATION_NODE)
        operation.fill = (struct fill_node){allocation.address, .width = allocation.bytes};
    return keep(&operation, 0);
}

static bool append_nodes(struct nodes *nodes, void *graph)
{
    size_t count = 0;
    void **order = in_order(graph, &count), *child;
    bool is_whole = order;
    for (size_t i = 0; is_whole && i < count; i++) {
        size_t place = nodes->count;
        struct node *more = place & (place + 1) ? nodes->at : realloc(nodes->at, 2 * (place + 1) * sizeof *more);
        if (!(is_whole = more))
            break;
        nodes->at = more, nodes->count++;
        struct node node = {.handle = order[i]};
        int type = -1;
        driver.cuGraphNodeGetType(node.handle, &type);
        if (type == CHILD_NODE)
            node.cannot_run = driver.cuGraphChildGraphNodeGetGraph(node.handle, &child) != 0 || !append_nodes(nodes, child);
        else if (type < HOST_NODE || type > RECORD_NODE)
            node.cannot_run = !(node.operation = read_operation(node.handle, type));
        node.descendants = nodes->count - place - 1;
        nodes->at[place] = node;
    }
    free(order);
    return is_whole;
}

static void free_nodes(struct nodes nodes)
{
    for (size_t i = 0; i < nodes.count; i++)
        let_go(nodes.at[i].operation);
    free(nodes.at);
}

/* From a graph of the same form. The program goes on naming the nodes by their first handles. */
static bool update_nodes(struct nodes nodes, void *graph)
{
    struct nodes fresh = {0};
    bool is_alike = append_nodes(&fresh, graph) && fresh.count == nodes.count;
    for (size_t i = 0; is_alike && i < nodes.count; i++) {
        struct operation *old = nodes.at[i].operation;
        nodes.at[i].operation = fresh.at[i].operation, nodes.at[i].cannot_run = fresh.at[i].cannot_run;
        fresh.at[i].operation = old;
    }
    free_nodes(fresh);
    return is_alike;
}

static bool set_parameters(struct node *node, enum node_type type, const void *parameters)
{
    if (type == CHILD_NODE)
        return update_nodes((struct nodes){node + 1, node->descendants}, (void *)parameters);
    if (!node->operation || node->operation->type != type)
        return !node->operation;
    struct operation operation = *node->operation;
    if (type == KERNEL_NODE)
        set_kernel(&operation, parameters);
    else if (type == COPY_NODE)
        operation.copy = *(const struct copy_3d *)parameters;
    else
        operation.fill = *(const struct fill_node *)parameters;
    let_go(node->operation);
    return (node->operation = keep(&operation, 0));
}

static bool change_node(struct nodes nodes, const struct api_call *api)
{
    const struct node_change *change = api->parameters;
    struct node *node = nodes.at;
    while (node < nodes.at + nodes.count && node->handle != change->node)
        node++;
    if (node == nodes.at + nodes.count)
        return false;
    if (strstr(api->function, "SetEnabled"))
        return node->is_disabled = !change->is_enabled, true;
    if (strstr(api->function, "ExecNodeSetParams")) {
        const struct any_node *any = change->parameters;
        return set_parameters(node, (enum node_type)any->type,
                              any->type == CHILD_NODE ? any->child : any->type == COPY_NODE ? (const void *)&any->copy.parameters : &any->kernel);
    }
    return set_parameters(node, strstr(api->function, "Kernel") ? KERNEL_NODE : strstr(api->function, "Memcpy") ? COPY_NODE
                          : strstr(api->function, "Memset") ? FILL_NODE : strstr(api->function, "Child") ? CHILD_NODE : EMPTY_NODE,
                          change->parameters);
}

static struct graph **place_of(void *executable)
{
    struct graph **place = &graphs;
    while (*place && (*place)->executable != executable)
        place = &(*place)->next;
    return place;
}

static void forget(void *executable)
{
    struct graph **place = place_of(executable), *graph = *place;
    if (!graph)
        return;
    *place = graph->next;
    free_nodes(graph->nodes);
    free(graph);
}

static bool remember(const struct made_from_graph *call)
{
    forget(*call->made);
    struct graph *graph = calloc(1, sizeof *graph);
    if (!graph)
        return false;
    graph->executable = *call->made, graph->next = graphs, graphs = graph;
    return append_nodes(&graph->nodes, call->graph);
}

/* False if the graph is gone, or if we cannot follow the change. */
static bool follow_change(const struct api_call *api)
{
    const struct graph_change *change = api->parameters;
    struct graph *graph = *place_of(change->executable);
    if (!graph || strstr(api->function, "Destroy"))
        return false;
    return strstr(api->function, "Update") ? update_nodes(graph->nodes, change->graph) : change_node(graph->nodes, api);
}

/* A graph that we cannot follow is forgotten, and so never replayed. */
void note_graph_call(enum call call, const struct api_call *api)
{
    const struct graph_change *change = api->parameters;
    const struct made_from_graph *making = api->parameters;
    if (!can_keep())
        return;
    pthread_mutex_lock(&lock);
    if (call == GRAPH_MADE && !remember(making))
        forget(*making->made);
    if (call == GRAPH_CHANGED && !follow_change(api))
        forget(change->executable);
    pthread_mutex_unlock(&lock);
}

bool operations_of_graph(const struct api_call *api, struct sequence *sequence)
{
    pthread_mutex_lock(&lock);
    struct graph *graph = *place_of(((const struct graph_change *)api->parameters)->executable);
    *sequence = (struct sequence){graph ? calloc(graph->nodes.count + 1, sizeof *sequence->at) : NULL, 0};
    bool is_whole = sequence->at;
    for (size_t i = 0; is_whole && i < graph->nodes.count; i++) {
        struct node *node = &graph->nodes.at[i];
        if ((is_whole = !node->cannot_run) && node->operation && !node->is_disabled)
            (sequence->at[sequence->count++] = node->operation)->users++;
    }
    pthread_mutex_unlock(&lock);
    return is_whole;
}
