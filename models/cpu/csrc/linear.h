/* Products with a weight matrix, which is read in place, in float32 or bfloat16.
 *
 * With few rows, the time goes to reading the weights. BLAS libraries repack them first, which
 * doubles it; `few_rows` reads each once. With many rows it goes to arithmetic: `many_rows`.
 */
enum {
    COLUMNS = REGISTERS / 5, /* with 4 rows, as many as fill the registers */
    PANEL_ROWS = 2 * LANES,
    PANEL_COLUMNS = 2 * COLUMNS,
    BLOCK_ROWS = 96,   /* BLOCK_ROWS by BLOCK_INNER inputs stay in the L2 cache */
    BLOCK_INNER = 640, /* PANEL_COLUMNS by BLOCK_INNER weights stay in the L1 cache */
    AHEAD = 512,       /* the bytes by which the fetching of weights leads their use */
    ITEMS_PER_THREAD = 2, /* of each matrix. Fewer leave a fast core idle; more cost bandwidth. */
};

typedef struct {
    const Matrix *matrix;
    float *y;
    int adds; /* to what y holds */
} Product;

INLINE Size weight_bytes(const Matrix *matrix) { return matrix->bfloat16 ? 2 : 4; }

/* A row past the last is the last again, whose results are dropped. */
INLINE const char *weight_row(const Matrix *matrix, Size n) {
    const Size index = MIN(n, matrix->outer - 1) * matrix->inner;
    return (const char *)matrix->weight + index * weight_bytes(matrix);
}

/* Multiply `rows` rows of x by COLUMNS rows of weights. Meanwhile fetch each row of weights from
 * `ahead` bytes on, by `stride` bytes a step. */
INLINE void dot_block(const int rows, const int bfloat16, const float *x, Size inner,
                      const char *const *from, Size ahead, Size stride, Quad *sums) {
    const char *w[COLUMNS];
    Vector totals[COLUMNS][4] = {0};
    UNROLLED for (int c = 0; c < COLUMNS; c++) w[c] = from[c];
    for (Size k = 0; k < inner; k += LANES, ahead += stride) {
        Vector weights[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            __builtin_prefetch(w[c] + ahead);
            weights[c] = in_register(load_weights(w[c], k, bfloat16));
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            const Vector input = in_register(load(x + r * inner + k));
            UNROLLED for (int c = 0; c < COLUMNS; c++)
                totals[c][r] = in_register(totals[c][r] + weights[c] * input);
        }
    }
    UNROLLED for (int c = 0; c < COLUMNS; c++) sums[c] = sum_four(totals[c]);
}

/* Each case is a function of its own. Inlined into their caller, they run out of registers. */
#define DOT_BLOCK(rows, bfloat16)                                                                  \
    static __attribute__((noinline)) void dot_##rows##_##bfloat16(                                 \
        const float *x, Size inner, const char *const *w, Size ahead, Size stride, Quad *sums) {   \
        dot_block(rows, bfloat16, x, inner, w, ahead, stride, sums);                               \
    }
DOT_BLOCK(1, 0) DOT_BLOCK(2, 0) DOT_BLOCK(3, 0) DOT_BLOCK(4, 0)
DOT_BLOCK(1, 1) DOT_BLOCK(2, 1) DOT_BLOCK(3, 1) DOT_BLOCK(4, 1)
static __typeof__(dot_1_0) *const dot_blocks[2][4] = {
    {dot_1_0, dot_2_0, dot_3_0, dot_4_0},
    {dot_1_1, dot_2_1, dot_3_1, dot_4_1},
};

/* The outputs [start, stop). Their weights are read as COLUMNS streams that lie far apart, which
 * keeps more reads from memory under way than one stream does. */
static void few_rows(Product product, const float *x, Size rows, Size start, Size stop) {
    const Matrix *matrix = product.matrix;
    const Size inner = matrix->inner, outer = matrix->outer, gap = CEIL_DIV(stop - start, COLUMNS);
    /* Later weights are fetched evenly over all the work on the present ones. */
    const Size stride = CEIL_DIV(LANES * weight_bytes(matrix), CEIL_DIV(rows, 4));
    for (Size first = start; first < start + gap; first++) {
        const char *w[COLUMNS];
        for (int c = 0; c < COLUMNS; c++) w[c] = weight_row(matrix, first + c * gap);
        Size ahead = rows > 4 ? inner * weight_bytes(matrix) : AHEAD;
        for (Size m = 0; m < rows; m += 4, ahead += stride * (inner / LANES)) {
            const Size count = MIN(4, rows - m);
            Quad sums[COLUMNS];
            dot_blocks[matrix->bfloat16][count - 1](x + m * inner, inner, w, ahead, stride, sums);
            for (Size c = 0, n = first; c < COLUMNS && n < stop; c++, n += gap) {
                const Quad biased = sums[c] + (matrix->bias ? matrix->bias[n] : 0);
                float *y = product.y + m * outer + n;
                UNROLLED for (int r = 0; r < 4; r++)
                    if (r < count) y[r * outer] = biased[r] + (product.adds ? y[r * outer] : 0);
            }
        }
    }
}

/* Transpose PANEL_ROWS rows of x into [inner, PANEL_ROWS], so that each lane holds a row. */
static void pack_panel(const float *x, Size rows, Size inner, Size first, float *packed) {
    const float *from[PANEL_ROWS];
    for (int r = 0; r < PANEL_ROWS; r++) from[r] = x + MIN(first + r, rows - 1) * inner;
    packed += first * inner;
    for (Size k = 0; k < inner; k++)
        for (int r = 0; r < PANEL_ROWS; r++) packed[k * PANEL_ROWS + r] = from[r][k];
}

/* Multiply one panel of x by PANEL_COLUMNS rows of weights, over `length` inputs. Meanwhile fetch
 * as many rows that begin at `ahead` and lie `pitch` bytes apart, by `stride` bytes a step. */
static __attribute__((noinline)) void
panel_block(const float *panel, const float weights[][BLOCK_INNER], Size length, const char *ahead,
            Size pitch, Size stride, float sums[][PANEL_ROWS]) {
    Vector totals[PANEL_COLUMNS][2] = {0};
    for (Size step = 0; step < length; step += LANES, ahead += stride) {
        UNROLLED for (int c = 0; c < PANEL_COLUMNS; c++)
            __builtin_prefetch(ahead + c * pitch, 0, 2);
        UNROLLED for (int k = 0; k < LANES; k++, panel += PANEL_ROWS) {
            const Vector low = in_register(load(panel)), high = in_register(load(panel + LANES));
            UNROLLED for (int c = 0; c < PANEL_COLUMNS; c++) {
                const Vector weight = splat(weights[c][step + k]);
                totals[c][0] = in_register(totals[c][0] + low * weight);
                totals[c][1] = in_register(totals[c][1] + high * weight);
            }
        }
    }
    UNROLLED for (int c = 0; c < PANEL_COLUMNS; c++) {
        store(sums[c], totals[c][0]);
        store(sums[c] + LANES, totals[c][1]);
    }
}

/* What the inputs [k, k + length) add to the rows [top, bottom) of PANEL_COLUMNS outputs from n. */
static void many_rows_block(Product product, const float *packed, Size top, Size bottom, Size k,
                            Size length, Size n) {
    const Matrix *matrix = product.matrix;
    const Size columns = MIN(PANEL_COLUMNS, matrix->outer - n), size = weight_bytes(matrix);
    _Alignas(64) float weights[PANEL_COLUMNS][BLOCK_INNER], sums[PANEL_COLUMNS][PANEL_ROWS];
    float bias[PANEL_COLUMNS] = {0};
    for (int c = 0; c < PANEL_COLUMNS; c++) {
        const char *row = weight_row(matrix, n + c);
        if (matrix->bfloat16)
            _Pragma("GCC unroll 4") for (Size i = 0; i < length; i += LANES)
                store(weights[c] + i, load_weights(row, k + i, 1));
        else memcpy(weights[c], row + k * size, length * size);
        if (matrix->bias && !k && c < columns) bias[c] = matrix->bias[n + c];
    }
    const char *ahead = weight_row(matrix, n + PANEL_COLUMNS) + k * size;
    const Size stride = CEIL_DIV(LANES * size, CEIL_DIV(bottom - top, PANEL_ROWS));
    for (Size m = top; m < bottom; m += PANEL_ROWS, ahead += stride * (length / LANES)) {
        const float *panel = packed + m * matrix->inner + k * PANEL_ROWS;
        panel_block(panel, weights, length, ahead, matrix->inner * size, stride, sums);
        for (Size r = 0; r < MIN(PANEL_ROWS, bottom - m); r++) {
            float *y = product.y + (m + r) * matrix->outer + n;
            UNROLLED for (int c = 0; c < PANEL_COLUMNS; c++)
                if (c < columns) y[c] = sums[c][r] + bias[c] + (k || product.adds ? y[c] : 0);
        }
    }
}

static void many_rows(Product product, const float *packed, Size rows, Size start, Size stop) {
    const Size inner = product.matrix->inner;
    const Size length = CEIL_DIV(inner / LANES, CEIL_DIV(inner, BLOCK_INNER)) * LANES;
    for (Size top = 0; top < rows; top += BLOCK_ROWS)
        for (Size k = 0; k < inner; k += length)
            for (Size n = start; n < stop; n += PANEL_COLUMNS)
                many_rows_block(product, packed, top, MIN(top + BLOCK_ROWS, rows), k,
                                MIN(length, inner - k), n);
}

/* Multiply x [rows, inner] by the transposes of `count` matrices. */
static void multiply(Worker *worker, const float *x, Size rows, float *packed, int count,
                     const Product *products) {
    /* Panels pay only if little of the last one is padding. */
    const int many = 5 * rows > 4 * CEIL_DIV(rows, PANEL_ROWS) * PANEL_ROWS && rows > 12;
    if (many) {
        SHARED_LOOP(panel, worker, CEIL_DIV(rows, PANEL_ROWS))
            pack_panel(x, rows, products->matrix->inner, panel * PANEL_ROWS, packed);
        barrier(worker);
    }
    for (const Product *product = products; product < products + count; product++) {
        const Size outer = product->matrix->outer, items = worker->team->threads * ITEMS_PER_THREAD;
        const Size width = CEIL_DIV(outer, items * PANEL_COLUMNS) * PANEL_COLUMNS;
        SHARED_LOOP(item, worker, CEIL_DIV(outer, width)) {
            const Size start = item * width, stop = MIN(start + width, outer);
            if (many) many_rows(*product, packed, rows, start, stop);
            else few_rows(*product, x, rows, start, stop);
        }
    }
    barrier(worker);
}

void EXPORTED(linear)(LinearCall *call) {
    Worker worker = join_team(&call->team);
    multiply(&worker, call->x, call->rows, call->packed, 1, &(Product){&call->matrix, call->y, 0});
}
