/* Attention over the KV cache, read in place, with a running softmax.
 *
 * The queries of a tile share a KV head and come from neighbouring tokens, so a span that they all
 * see, such as a prompt, is read from memory once for all of them. They go four at a time.
 */
enum {
    MAX_HEAD_DIM = 256,
    TILE = 16, /* queries at most */
    KEYS = 24, /* in a block. Registers of scores and groups of COLUMNS keys both divide it. */
    VALUE_REGISTERS = REGISTERS / 8, /* for each of four queries */
};

/* Four queries. Lane i of a vector belongs to query i % 4. */
typedef struct {
    _Alignas(64) float query[4 * MAX_HEAD_DIM], output[4 * MAX_HEAD_DIM]; /* each [4, head_dim] */
    Vector top;           /* the highest score so far */
    Vector mass;          /* parts of the sum of the weights, relative to that score */
    Integers first, last; /* the keys of the current span that a query sees */
    int sees_span;
} Queries;

/* Add weighted values to `registers` registers of each output, and fetch the next block's. */
INLINE void add_values(const int registers, Queries *queries, Size head_dim, Size d,
                       const float *const *keys, Size count, const float *weights, Vector decay) {
    Vector totals[4][VALUE_REGISTERS] = {0};
    for (Size j = 0; j < count; j++) {
        Vector values[VALUE_REGISTERS];
        UNROLLED for (int i = 0; i < registers; i++) {
            if (i * LANES % 16 == 0) __builtin_prefetch(keys[KEYS + j] + head_dim + d + i * LANES);
            values[i] = in_register(load(keys[j] + head_dim + d + i * LANES));
        }
        UNROLLED for (int q = 0; q < 4; q++)
            UNROLLED for (int i = 0; i < registers; i++)
                totals[q][i] += values[i] * weights[4 * j + q];
    }
    UNROLLED for (int q = 0; q < 4; q++)
        UNROLLED for (int i = 0; i < registers; i++) {
            float *output = queries->output + q * head_dim + d + i * LANES;
            store(output, load(output) * decay[q] + totals[q][i]);
        }
}

/* Attend to `count` keys, of which the first has the index `start` in its span. */
static __attribute__((noinline)) void
attend_block(Queries *queries, Size head_dim, const float *const *keys, Size start, Size count) {
    union {
        Quad by_key[KEYS];
        Vector vectors[4 * KEYS / LANES];
        float numbers[4 * KEYS];
    } scores;
    for (Size j = 0; j < count; j += COLUMNS) /* it fetches the next block's keys */
        dot_block(4, 0, queries->query, head_dim, (const char *const *)keys + j,
                  (keys[KEYS + j] - keys[j]) * sizeof(float), sizeof(Vector), scores.by_key + j);

    const Size vectors = CEIL_DIV(4 * count, LANES);
    Vector highest = queries->top, top, mass = {0};
    Integers index;
    UNROLLED for (int lane = 0; lane < LANES; lane++) index[lane] = start + lane / 4;
    for (Size v = 0; v < vectors; v++, index += LANES / 4) {
        const Integers seen = (queries->first <= index) & (index <= queries->last);
        scores.vectors[v] = choose(seen, scores.vectors[v], splat(-INFINITY));
        highest = choose(scores.vectors[v] > highest, scores.vectors[v], highest);
    }
    top = highest;
    UNROLLED for (int shift = 4; shift < LANES; shift += 4) {
        Vector rotated;
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            rotated[lane] = highest[(lane + shift) % LANES];
        top = choose(rotated > top, rotated, top);
    }
    for (Size v = 0; v < vectors; v++)
        mass += scores.vectors[v] = exponential(scores.vectors[v] - top);
    const Vector decay = exponential(queries->top - top);
    queries->top = top;
    queries->mass = queries->mass * decay + mass;

    Size d = 0;
    for (; d + VALUE_REGISTERS * LANES <= head_dim; d += VALUE_REGISTERS * LANES)
        add_values(VALUE_REGISTERS, queries, head_dim, d, keys, count, scores.numbers, decay);
    for (; d < head_dim; d += LANES)
        add_values(1, queries, head_dim, d, keys, count, scores.numbers, decay);
}

/* Attend to the keys [start, stop) of a span. `cache` points at the KV head in slot 0. */
static void attend_span(Queries *tile, Size fours, Size head_dim, const float *cache, Size stride,
                        const Span *span, Size start, Size stop) {
    for (Size block = start / KEYS * KEYS; block < stop; block += KEYS) {
        const float *keys[2 * KEYS]; /* of this block and the next */
        const Size count = MIN(KEYS, stop - block);
        for (Size j = 0; j < KEYS + count; j++)
            keys[j] = cache + span->slots[MIN(block + j, stop - 1)] * stride;
        for (Queries *queries = tile; queries < tile + fours; queries++)
            if (queries->sees_span) attend_block(queries, head_dim, keys, block, count);
    }
}

/* Attend for `count` queries of one KV head, numbered token by token from `first_query`. */
static void attend_tile(const Batch *batch, const Attention *attention, const float *query,
                        const float *cache, float *output, Size kv_head, Size first_query,
                        Size count) {
    const Size head_dim = attention->head_dim, group = attention->heads / attention->kv_heads;
    const Size fours = CEIL_DIV(count, 4);
    Size offsets[TILE], positions[TILE];
    const Span *next[TILE], *end[TILE];
    Queries tile[TILE / 4];
    for (Size i = 0; i < fours; i++) {
        tile[i].top = splat(-1e30f), tile[i].mass = splat(0);
        memset(tile[i].query, 0, 4 * head_dim * sizeof(float));
        memset(tile[i].output, 0, 4 * head_dim * sizeof(float));
    }
    for (Size q = 0; q < count; q++) {
        const Size t = (first_query + q) / group;
        const Size head = kv_head * group + (first_query + q) % group;
        const Token *token = batch->tokens + t;
        offsets[q] = (t * attention->heads + head) * head_dim, positions[q] = token->position;
        next[q] = batch->spans + token->first_span, end[q] = batch->spans + token->end_span;
        for (Size d = 0; d < head_dim; d++)
            tile[q / 4].query[q % 4 * head_dim + d] = query[offsets[q] + d] * attention->scale;
    }
    /* Each query goes through its own spans in order, together with all whose next is the same. */
    for (Size leader = 0; leader < count; leader++)
        while (next[leader] < end[leader]) {
            const Span *span = next[leader];
            Size start = span->length, stop = 0;
            for (Size i = 0; i < fours; i++) {
                tile[i].sees_span = 0;
                tile[i].first = (Integers){0}, tile[i].last = (Integers){0} - 1;
            }
            for (Size q = leader; q < count; q++) {
                if (next[q] == end[q] || next[q]->slots != span->slots) continue;
                next[q]++;
                const Size own = positions[q] - span->position, last = MIN(own, span->length - 1);
                const Size first = attention->window ? MAX(own - attention->window + 1, 0) : 0;
                tile[q / 4].sees_span = 1;
                for (int lane = q % 4; lane < LANES; lane += 4)
                    tile[q / 4].first[lane] = first, tile[q / 4].last[lane] = last;
                start = MIN(start, first), stop = MAX(stop, last + 1);
            }
            attend_span(tile, fours, head_dim, cache + kv_head * batch->head_stride,
                        batch->slot_stride, span, start, stop);
        }
    for (Size q = 0; q < count; q++) {
        const float mass = fold(tile[q / 4].mass)[q % 4];
        for (Size d = 0; d < head_dim; d++)
            output[offsets[q] + d] = tile[q / 4].output[q % 4 * head_dim + d] / mass;
    }
}

static void attend(Worker *worker, const Batch *batch, const Attention *attention,
                   const float *query, const float *cache, float *output) {
    const Size queries = batch->count * (attention->heads / attention->kv_heads);
    Size size = TILE; /* smaller, if that is needed to keep all threads busy */
    while (size > 4 && attention->kv_heads * CEIL_DIV(queries, size) < 2 * worker->team->threads)
        size -= 4;
    const Size tiles = CEIL_DIV(queries, size);
    size = CEIL_DIV(queries, 4 * tiles) * 4;
    /* Head by head, so that the keys that neighbouring tiles share stay in the cache. */
    SHARED_LOOP(item, worker, attention->kv_heads * tiles) {
        const Size first = item % tiles * size;
        attend_tile(batch, attention, query, cache, output, item / tiles, first,
                    MIN(size, queries - first));
    }
    barrier(worker);
}

void EXPORTED(attend)(AttendCall *call) {
    Worker worker = join_team(&call->team);
    attend(&worker, &call->batch, &call->attention, call->query, call->cache, call->output);
}
