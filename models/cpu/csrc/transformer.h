/* A whole forward pass of a Llama or Qwen model, from token ids to logits, in float32.
 *
 * avx2.c, avx512.c and neon.c each compile it for one instruction set. They define LANES and
 * REGISTERS, EXPORTED (a function's name), WIDEN (load bfloat16s), IN_REGISTER (the constraint of
 * a vector register in inline assembly) and RELAX (a pause in a spin).
 */
#include "types.h"

#include "team.h"
#include "vector.h"

#include "linear.h"

#include "attention.h"

static void rms_norm(const float *x, const float *weight, Size size, float epsilon, float *y) {
    Vector squares = {0};
    Size i = 0;
    for (; i + LANES <= size; i += LANES) squares += load(x + i) * load(x + i);
    float sum = sum_lanes(squares);
    for (; i < size; i++) sum += x[i] * x[i];
    const float scale = 1 / sqrtf(sum / size + epsilon);
    for (i = 0; i < size; i++) y[i] = weight[i] * (x[i] * scale);
}

static void normalize(Worker *worker, const Model *model, const float *x, Size rows,
                      const float *weight, float *y) {
    const Size width = model->embedding.inner;
    SHARED_LOOP(t, worker, rows)
        rms_norm(x + t * width, weight, width, model->epsilon, y + t * width);
    barrier(worker);
}

/* Look up a token's embedding, and the cosines and then the sines of its position. */
static void embed(const Model *model, Size id, Size position, float *x, float *angles) {
    const Matrix *table = &model->embedding;
    const Size half = model->layers->attention.head_dim / 2;
    for (Size i = 0; i < table->inner; i += LANES)
        store(x + i, load_weights(weight_row(table, id), i, table->bfloat16));
    for (Size i = 0; i < half; i++) {
        const float angle = position * model->frequencies[i];
        angles[i] = cosf(angle) * model->rope_scale;
        angles[half + i] = sinf(angle) * model->rope_scale;
    }
}

/* Apply a head's norm, if it has one, and RoPE, in place. */
static void rotate(float *head, Size head_dim, const float *norm, float epsilon,
                   const float *restrict angles) {
    const Size half = head_dim / 2;
    if (norm) rms_norm(head, norm, head_dim, epsilon, head);
    for (Size i = 0; i < half; i++) {
        const float low = head[i], high = head[half + i];
        head[i] = low * angles[i] - high * angles[half + i];
        head[half + i] = high * angles[i] + low * angles[half + i];
    }
}

/* Rotate one token's queries and keys, and put its keys and values into their slot. */
static void rotate_and_store(const Layer *layer, float epsilon, const float *angles, float *query,
                             float *key, const float *value, float *slot, Size head_stride) {
    const Size head_dim = layer->attention.head_dim;
    for (Size h = 0; h < layer->attention.heads; h++)
        rotate(query + h * head_dim, head_dim, layer->query_norm, epsilon, angles);
    for (Size h = 0; h < layer->attention.kv_heads; h++, slot += head_stride) {
        rotate(key + h * head_dim, head_dim, layer->key_norm, epsilon, angles);
        memcpy(slot, key + h * head_dim, head_dim * sizeof(float));
        memcpy(slot + head_dim, value + h * head_dim, head_dim * sizeof(float));
    }
}

/* gate = SiLU(gate) * up */
static void swiglu(float *gate, const float *up, Size size) {
    for (Size i = 0; i < size; i += LANES) {
        const Vector x = load(gate + i), small = exponential(choose(x < 0, x, -x));
        store(gate + i, x * choose(x < 0, small, splat(1)) / (1 + small) * load(up + i));
    }
}

void EXPORTED(forward)(ForwardCall *call) {
    const Model *model = call->model;
    const Batch *batch = &call->batch;
    const Size rows = batch->count, width = model->embedding.inner, size = call->scratch_size;
    const Size head_dim = model->layers->attention.head_dim;
    float *x = call->scratch, *normed = x + size, *angles = normed + size, *packed = angles + size;
    float *query = packed + size, *key = query + size, *value = key + size, *mixed = value + size;
    float *gate = query, *up = key;
    Worker self = join_team(&call->team), *worker = &self;

    SHARED_LOOP(t, worker, rows)
        embed(model, call->ids[t], batch->tokens[t].position, x + t * width, angles + t * head_dim);
    barrier(worker);
    for (Size index = 0; index < model->depth; index++) {
        const Layer *layer = model->layers + index;
        const Size q_size = layer->query.outer, kv_size = layer->key.outer, inner = layer->up.outer;
        float *cache = call->caches[index];

        normalize(worker, model, x, rows, layer->attention_norm, normed);
        const Product qkv[] = {{&layer->query, query}, {&layer->key, key}, {&layer->value, value}};
        multiply(worker, normed, rows, packed, 3, qkv);
        SHARED_LOOP(t, worker, rows)
            rotate_and_store(layer, model->epsilon, angles + t * head_dim, query + t * q_size,
                             key + t * kv_size, value + t * kv_size,
                             cache + batch->tokens[t].slot * batch->slot_stride,
                             batch->head_stride);
        barrier(worker);
        attend(worker, batch, &layer->attention, query, cache, mixed);
        multiply(worker, mixed, rows, packed, 1, &(Product){&layer->output, x, .adds = 1});

        normalize(worker, model, x, rows, layer->mlp_norm, normed);
        const Product gate_and_up[] = {{&layer->gate, gate}, {&layer->up, up}};
        multiply(worker, normed, rows, packed, 2, gate_and_up);
        SHARED_LOOP(t, worker, rows) swiglu(gate + t * inner, up + t * inner, inner);
        barrier(worker);
        multiply(worker, gate, rows, packed, 1, &(Product){&layer->down, x, .adds = 1});
    }
    if (!call->wanted_count) return;
    SHARED_LOOP(t, worker, call->wanted_count)
        rms_norm(x + call->wanted[t] * width, model->norm, width, model->epsilon,
                 normed + t * width);
    barrier(worker);
    multiply(worker, normed, call->wanted_count, packed, 1, &(Product){&model->head, call->logits});
}
