/* Print the logits of a fixed random model for a prompt and then for three threads of it.
 * It needs no Python, so that it can run under an emulator. KERNELS names the file to include. */
#include KERNELS
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { WIDTH = 64, MLP = 96, HEADS = 4, HEAD = 16, WORDS = 50, PROMPT = 45, SLOTS = PROMPT + 3 };

static float *randoms(Size count) {
    static uint32_t state = 1;
    float *values = malloc(count * sizeof(float));
    for (Size i = 0; i < count; i++)
        values[i] = (int32_t)(state = state * 1664525 + 1013904223) / 4e9;
    return values;
}

static Matrix matrix(Size outer, Size inner, int bfloat16) {
    float *values = randoms(outer * inner);
    uint16_t *halves = malloc(outer * inner * 2);
    for (Size i = 0; i < outer * inner; i++) memcpy(halves + i, (char *)(values + i) + 2, 2);
    return (Matrix){bfloat16 ? (void *)halves : values, randoms(outer), outer, inner, bfloat16};
}

static void *work(void *call) { return EXPORTED(forward)(call), NULL; }

static void print_logits(const Model *model, float *cache, const Token *tokens, const Span *spans,
                         Size count) {
    Size ids[PROMPT], wanted[3] = {0, 1, count - 1}, size = (PROMPT + 32) * MLP;
    for (Size t = 0; t < count; t++) ids[t] = (7 * t + count) % WORDS;
    float logits[3 * WORDS];
    const Batch batch = {tokens, spans, count, 2 * HEAD, SLOTS * 2 * HEAD};
    ForwardCall call = {{2}, batch, model, &cache, ids, wanted, logits, randoms(8 * size), 3, size};
    pthread_t other;
    pthread_create(&other, NULL, work, &call);
    work(&call);
    pthread_join(other, NULL);
    for (int i = 0; i < 3 * WORDS; i++) printf("%.7f\n", logits[i]);
}

int main(void) {
    Layer layer = {.attention = {HEADS, 2, HEAD, 30, 0.25}};
    layer.query = matrix(WIDTH, WIDTH, 1), layer.output = matrix(WIDTH, WIDTH, 0);
    layer.key = matrix(2 * HEAD, WIDTH, 0), layer.value = matrix(2 * HEAD, WIDTH, 1);
    layer.gate = matrix(MLP, WIDTH, 1), layer.up = matrix(MLP, WIDTH, 0);
    layer.down = matrix(WIDTH, MLP, 1);
    layer.attention_norm = randoms(WIDTH), layer.mlp_norm = randoms(WIDTH);
    layer.query_norm = randoms(HEAD), layer.key_norm = randoms(HEAD);
    Model model = {.layers = &layer, .depth = 1, .rope_scale = 1, .epsilon = 1e-6};
    model.embedding = model.head = matrix(WORDS, WIDTH, 1);
    model.norm = randoms(WIDTH), model.frequencies = randoms(HEAD / 2);

    float *cache = randoms(2 * SLOTS * 2 * HEAD);
    int64_t slots[SLOTS];
    Token tokens[SLOTS];
    Span spans[6];
    for (Size t = 0; t < SLOTS; t++) slots[t] = t, tokens[t] = (Token){t, t, 0, 1};
    for (Size i = 0; i < 3; i++) {
        spans[2 * i] = (Span){slots, PROMPT, 0};
        spans[2 * i + 1] = (Span){slots + PROMPT + i, 1, PROMPT};
        tokens[PROMPT + i] = (Token){PROMPT, PROMPT + i, 2 * i, 2 * i + 2};
    }
    print_logits(&model, cache, tokens, spans, PROMPT);
    print_logits(&model, cache, tokens + PROMPT, spans, 3);
}
