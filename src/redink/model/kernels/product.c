// Float32 matrix products for AVX2.
//
// A weight is read as panels of 16 columns, each laid out row after row. A tile of 6 rows by one panel keeps
// its sums in 12 of the 16 vector registers. An entry is summed in one order however the work is split, so
// the result does not depend on the number of threads or on the other rows.
#include "shared.h"

#include <immintrin.h>
#include <string.h>

// DEPTH rows of PANELS panels fit the second-level cache, and ROWS by DEPTH of x the first.
enum { PANEL = 16, ROWS = 6, DEPTH = 768, PANELS = 6 };

// Memory that a tile asks for as it goes, `pace` bytes a turn, so that a later tile need not wait for it.
typedef struct {
    const float *start;
    long pace;
} Ahead;

INLINE void sum_tile(const int rows, long depth, Matrix x, const float *panel, float *y, long stride,
                     int adds, Ahead ahead) {
    __m256 sums[ROWS][2];
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
        sums[r][0] = sums[r][1] = _mm256_setzero_ps();
        __builtin_prefetch(y + r * stride);
    }
#pragma GCC unroll 2
    for (long k = 0; k < depth; k++, x.data += x.across, panel += PANEL) {
        __m256 left = _mm256_loadu_ps(panel), right = _mm256_loadu_ps(panel + 8);
        __builtin_prefetch((const char *)ahead.start + k * ahead.pace, 0, 2);
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            __m256 value = _mm256_set1_ps(x.data[r * x.down]);
            sums[r][0] = _mm256_fmadd_ps(value, left, sums[r][0]);
            sums[r][1] = _mm256_fmadd_ps(value, right, sums[r][1]);
        }
    }
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++)
        for (int half = 0; half < 2; half++) {
            float *place = y + r * stride + 8 * half;
            __m256 sum = sums[r][half];
            _mm256_storeu_ps(place, adds ? _mm256_add_ps(sum, _mm256_loadu_ps(place)) : sum);
        }
}

// The sums stay in registers only if the compiler knows how many rows there are, and sees little else.
static __attribute__((noipa)) void wide_tile(long rows, long depth, const Matrix *x, const float *panel,
                                             float *y, long stride, int adds, Ahead ahead) {
    switch (rows) {
        case 1: sum_tile(1, depth, *x, panel, y, stride, adds, ahead); break;
        case 2: sum_tile(2, depth, *x, panel, y, stride, adds, ahead); break;
        case 3: sum_tile(3, depth, *x, panel, y, stride, adds, ahead); break;
        case 4: sum_tile(4, depth, *x, panel, y, stride, adds, ahead); break;
        case 5: sum_tile(5, depth, *x, panel, y, stride, adds, ahead); break;
        default: sum_tile(6, depth, *x, panel, y, stride, adds, ahead);
    }
}

INLINE void tile(long rows, long columns, long depth, Matrix x, const float *panel, float *y, long stride,
                 int adds, Ahead ahead) {
    if (columns >= PANEL) return wide_tile(rows, depth, &x, panel, y, stride, adds, ahead);
    float sums[ROWS][PANEL];
    wide_tile(rows, depth, &x, panel, *sums, PANEL, 0, ahead);
    for (long r = 0; r < rows; r++, y += stride)
        for (long j = 0; j < columns; j++) y[j] = adds ? y[j] + sums[r][j] : sums[r][j];
}

INLINE Matrix from(Matrix matrix, long row, long column) {
    matrix.data += row * matrix.down + column * matrix.across;
    return matrix;
}

INLINE long parts_of(long whole, long part) { return (whole + part - 1) / part; }

// The first `depth` rows and `columns` columns of w as panels, the last filled up with zeros.
static void lay_out(long depth, long columns, Matrix w, float *restrict panels) {
    long whole = columns / PANEL, rest = columns % PANEL;
    if (w.across == 1)
        for (long k = 0; k < depth; k++)
            for (long p = 0; p < whole; p++) {
                __builtin_prefetch(from(w, k + 8, p * PANEL).data);
                memcpy(panels + (p * depth + k) * PANEL, from(w, k, p * PANEL).data, PANEL * sizeof(float));
            }
    else
        for (long p = 0; p < whole; p++)
            for (long k = 0; k < depth; k++)
                for (long j = 0; j < PANEL; j++)
                    panels[(p * depth + k) * PANEL + j] = *from(w, k, p * PANEL + j).data;
    for (long k = 0; rest && k < depth; k++)
        for (long j = 0; j < PANEL; j++)
            panels[(whole * depth + k) * PANEL + j] = j < rest ? *from(w, k, whole * PANEL + j).data : 0;
}

void multiply(long m, long n, long k, Matrix x, Matrix w, float *y, long stride, int adds) {
    _Alignas(64) float panels[PANELS * DEPTH * PANEL];
    for (long left = 0; left < n; left += PANELS * PANEL)
        for (long top = 0; top < k; top += DEPTH) {
            long columns = MIN(PANELS * PANEL, n - left), depth = MIN(DEPTH, k - top);
            lay_out(depth, columns, from(w, top, left), panels);
            for (long row = 0; row < m; row += ROWS)
                for (long j = 0; j < columns; j += PANEL) {
                    Ahead next_rows = {from(x, row + ROWS + j / PANEL, top).data, sizeof(float)};
                    tile(MIN(ROWS, m - row), columns - j, depth, from(x, row, top), panels + j * depth,
                         y + row * stride + left + j, stride, adds || top, next_rows);
                }
        }
}

// `multiply` on several threads, for a contiguous y.
void product(long threads, long m, long n, long k, const float *x, long x_down, long x_across, const float *w,
             long w_down, long w_across, float *y, long adds) {
    // Rows are split only as far as is needed to keep all threads busy, since each part lays out w again.
    long blocks = parts_of(n, PANELS * PANEL), parts = 1;
    while (blocks * parts % threads && blocks * parts < 4 * threads && 4 * ROWS * parts < m) parts++;
#pragma omp parallel for num_threads(threads) schedule(dynamic) collapse(2)
    for (long block = 0; block < blocks; block++)
        for (long part = 0; part < parts; part++) {
            long left = block * PANELS * PANEL, row = m * part / parts, rows = m * (part + 1) / parts - row;
            multiply(rows, MIN(PANELS * PANEL, n - left), k, from((Matrix){x, x_down, x_across}, row, 0),
                     from((Matrix){w, w_down, w_across}, 0, left), y + row * n + left, n, adds);
        }
}

// All of w as panels, for `packed_product`.
void pack(long threads, long n, long k, const float *w, long w_down, long w_across, float *panels) {
#pragma omp parallel for num_threads(threads)
    for (long left = 0; left < n; left += PANEL)
        lay_out(k, MIN(PANEL, n - left), from((Matrix){w, w_down, w_across}, 0, left), panels + left * k);
}

// For few rows, where reading the weight takes as long as the arithmetic: the two go on at once.
void packed_product(long threads, long m, long n, long k, const float *x, const float *panels, float *y,
                    long adds) {
    long tiles = parts_of(m, ROWS), share = parts_of(PANEL, tiles ? tiles : 1);
#pragma omp parallel for num_threads(threads)
    for (long left = 0; left < n; left += PANEL)
        for (long t = 0; t < tiles; t++) {
            long row = m * t / tiles, rows = m * (t + 1) / tiles - row;
            Ahead next_panel = {panels + (left + PANEL + t * PANEL / tiles) * k, share * sizeof(float)};
            tile(rows, n - left, k, (Matrix){x + row * k, k, 1}, panels + left * k, y + row * n + left, n,
                 adds, next_panel);
        }
}
