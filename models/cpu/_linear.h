/* The product with a weight matrix, for one width of register. _kernels.c includes it for each.
 *
 * Before each inclusion it defines LINEAR and BLOCK (names), TARGET, WIDE (the register's type),
 * NARROWED (a register folded to 8 lanes) and COLUMNS (as many as fill the registers).
 */

/* Up to 4 rows of x by COLUMNS rows of w. */
TARGET static inline __attribute__((always_inline)) void
BLOCK(const int rows, const float *x, const float *w[COLUMNS], float *y, Size columns, Size inner,
      Size outer, const char *ahead, Size stride) {
    enum { STEP = sizeof(WIDE) / sizeof(float), LINES = (COLUMNS * sizeof(WIDE) + 63) / 64 };
    const int fetches = stride <= 128 ? 2 : LINES;
    WIDE totals[COLUMNS][4] = {0};
    for (Size k = 0; k < inner; k += STEP, ahead += stride) {
        WIDE weights[COLUMNS];
        UNROLLED for (int i = 0; i < LINES; i++)
            if (i < fetches) __builtin_prefetch(ahead + 64 * i);
        UNROLLED for (int c = 0; c < COLUMNS; c++) weights[c] = *(const WIDE *)(w[c] + k);
        UNROLLED for (int r = 0; r < rows; r++) {
            WIDE input = *(const WIDE *)(x + r * inner + k);
            UNROLLED for (int c = 0; c < COLUMNS; c++) totals[c][r] += weights[c] * input;
        }
    }
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
        Vector narrow[4];
        UNROLLED for (int r = 0; r < 4; r++) narrow[r] = NARROWED(totals[c][r]);
        __m128 four = sums(narrow);
        UNROLLED for (int r = 0; r < rows; r++) if (c < columns) y[r * outer + c] = four[r];
    }
}

/* y [rows, outer] = x [rows, inner] times the transpose of weight [outer, inner] */
TARGET static void LINEAR(const float *x, const float *weight, float *y, Size rows, Size inner,
                          Size outer, int threads) {
    /* Later weights are fetched evenly over all the work on the present ones. */
    const Size stride = COLUMNS * sizeof(WIDE) / ((rows + 3) / 4);
    const Size steps = inner * sizeof(float) / sizeof(WIDE);
#pragma omp parallel for num_threads(threads) if (rows * inner * outer > WORTH_A_THREAD)
    for (Size n = 0; n < outer; n += COLUMNS) {
        const float *w[COLUMNS];
        for (int c = 0; c < COLUMNS; c++) w[c] = weight + MIN(n + c, outer - 1) * inner;
        const char *ahead = (const char *)(w[0] + COLUMNS * inner);
        for (Size m = 0; m < rows; m += 4, ahead += stride * steps) {
#define ROWS(r) \
    BLOCK(r, x + m * inner, w, y + m * outer + n, outer - n, inner, outer, ahead, stride)
            switch (rows - m) {
            case 1: ROWS(1); break;
            case 2: ROWS(2); break;
            case 3: ROWS(3); break;
            default: ROWS(4);
            }
        }
    }
}

#undef LINEAR
#undef BLOCK
#undef TARGET
#undef WIDE
#undef NARROWED
#undef COLUMNS
