/* The arguments of the kernels, which library.py mirrors. Python checks them; C does not. */
#include <stddef.h>
#include <stdint.h>

typedef int64_t Size;

/* A linear layer as PyTorch stores it. */
typedef struct {
    const void *weight; /* [outer, inner] */
    const float *bias;  /* [outer], or null */
    Size outer, inner;
    Size bfloat16; /* whether the weight is in bfloat16, and not in float32 */
} Matrix;

/* Tokens at successive positions, whose keys and values are in these slots of the KV cache. */
typedef struct {
    const int64_t *slots;
    Size length, position;
} Span;

/* A token of a forward pass. It attends to its spans, up to its own position. */
typedef struct {
    Size position, slot;
    Size first_span, end_span;
} Token;

typedef struct {
    const Token *tokens;
    const Span *spans;
    Size count; /* of tokens */
    /* A layer's KV cache is [slots, kv_heads, 2 * head_dim]: a key, and then its value. */
    Size slot_stride, head_stride;
} Batch;

typedef struct {
    Size heads, kv_heads, head_dim;
    Size window; /* in positions, or 0 for none */
    float scale;
} Attention;

typedef struct {
    Matrix query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; /* null except in Qwen3 */
    Attention attention;
} Layer;

typedef struct {
    Matrix embedding, head;
    const Layer *layers;
    const float *norm;
    const float *frequencies; /* of RoPE, [head_dim / 2] */
    Size depth;
    float rope_scale, epsilon;
} Model;

/* The counters by which threads share out the work of one call. They start at 0. */
typedef struct {
    Size threads;
    char gap[120]; /* each counter has a cache line to itself */
    Size claimed;
    char second_gap[120];
    Size finished;
    char third_gap[120];
} Team;

typedef struct {
    Team team;
    Matrix matrix;
    const float *x; /* [rows, inner] */
    float *y;       /* [rows, outer] */
    float *packed;  /* room for x, with its rows rounded up to a multiple of 32 */
    Size rows;
} LinearCall;

typedef struct {
    Team team;
    Batch batch;
    Attention attention;
    const float *query; /* [tokens, heads, head_dim], like the output */
    const float *cache;
    float *output;
} AttendCall;

typedef struct {
    Team team;
    Batch batch;
    const Model *model;
    float *const *caches; /* one for each layer */
    const Size *ids;      /* one for each token */
    const Size *wanted;   /* the tokens whose logits are asked for */
    float *logits;        /* [wanted_count, vocabulary] */
    float *scratch;       /* 8 arrays of `scratch_size` numbers */
    Size wanted_count, scratch_size;
} ForwardCall;
