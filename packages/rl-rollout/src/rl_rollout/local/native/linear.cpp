// `linear`: a linear layer, followed by `then`, with `other` if that takes one. BLOCK divides both of its sizes.
//
// With few rows the time goes to reading the weights, so they are read as they lie, and asked for a block ahead.

#include <algorithm>
#include <vector>

#include "vectors.h"

enum Then { NOTHING, SILU, MULTIPLY, ADD };

inline Floats silu(Floats x) {
    Floats small = exponential(x < 0 ? x : -x);
    return x * (x < 0 ? small : Floats{} + 1.f) / (1.f + small);
}

inline Floats followed(Floats y, int then, const Number* other, int64_t place) {
    if (then == SILU) return silu(y);
    if (then == MULTIPLY) return y * load(other + place);
    if (then == ADD) return y + load(other + place);
    return y;
}

#if BFLOAT16 && defined(__AMX_BF16__) && defined(__linux__)

#include <sys/syscall.h>
#include <unistd.h>

namespace {

// Four tiles hold the sums of BLOCK outputs for BLOCK rows, and a step takes BLOCK inputs.
constexpr int BLOCK = 2 * LANES;
// The inputs of so many rows stay in the second-level cache.
constexpr int64_t ROWS_AT_ONCE = 256;

struct alignas(64) TileShapes {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
} tile_shapes;

const Integers LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The first `count` of the four-byte numbers that lie `stride` apart, and then zeros.
inline Floats column(const void* from, int stride, int count = LANES) {
    __mmask16 real = (1 << std::clamp(count, 0, LANES)) - 1;
    return _mm512_mask_i32gather_ps(Floats{}, real, (__m512i)(LANE * stride), from, 4);
}

// sums[output][row], for BLOCK of each. While it works, the weights at `next` are on their way from memory.
inline void multiply(const Number* weight, const Floats* pairs, int64_t inputs, bool both_halves, const Number* next,
                     float (*sums)[BLOCK]) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int64_t at = 0; at < inputs; at += BLOCK) {
        if (next) prefetch(next + at * BLOCK, BLOCK * BLOCK);
        _tile_loadd(4, weight + at, inputs * sizeof(Number));
        _tile_loadd(5, weight + LANES * inputs + at, inputs * sizeof(Number));
        _tile_loadd(6, pairs + at / 2, sizeof(Floats));
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 5, 6);
        if (both_halves) {
            _tile_loadd(7, pairs + (inputs + at) / 2, sizeof(Floats));
            _tile_dpbf16ps(2, 4, 7);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[LANES][0], sizeof sums[0]);
    _tile_stored(2, &sums[0][LANES], sizeof sums[0]);
    _tile_stored(3, &sums[LANES][LANES], sizeof sums[0]);
    asm volatile("" ::: "memory");  // The compiler doesn't know that tiles are stored to memory.
}

}  // namespace

// Linux lets a process use the tiles only once it has asked.
extern "C" int has_linear() {
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

// On AMX tiles.
extern "C" void linear(const Number* x, int64_t rows, int64_t inputs, const Number* weight, const Number* bias,
                       int64_t outputs, int then, const Number* other, Number* result, int64_t result_stride,
                       int threads) {
    // For each LANES rows, and each pair of inputs: that pair of every row, which is how a tile takes them.
    thread_local std::vector<Floats> buffer;
    buffer.resize(std::max<size_t>(buffer.size(), ROWS_AT_ONCE / LANES * inputs / 2));
    Floats* pairs = buffer.data();
#pragma omp parallel num_threads(threads)
    {
        _tile_loadconfig(&tile_shapes);
        alignas(64) float sums[BLOCK][BLOCK];
        for (int64_t first = 0; first < rows; first += ROWS_AT_ONCE) {
            int64_t count = std::min(ROWS_AT_ONCE, rows - first);
#pragma omp for collapse(2)
            for (int64_t row = 0; row < count; row += LANES) {
                for (int64_t at = 0; at < inputs; at += 2)
                    pairs[(row / LANES * inputs + at) / 2] =
                        column(x + (first + row) * inputs + at, inputs / 2, count - row);
            }
#pragma omp for schedule(static)
            for (int64_t output = 0; output < outputs; output += BLOCK) {
                const Number* own = weight + output * inputs;
                for (int64_t row = 0; row < count; row += BLOCK) {
                    const Number* next = row == 0 && output + BLOCK < outputs ? own + BLOCK * inputs : nullptr;
                    multiply(own, pairs + row / LANES * inputs / 2, inputs, count - row > LANES, next, sums);
                    for (int64_t line = 0; line < std::min<int64_t>(BLOCK, count - row); line++) {
                        for (int half : {0, LANES}) {
                            int64_t place = (first + row + line) * result_stride + output + half;
                            Floats y = column(&sums[half][line], BLOCK);
                            if (bias) y += load(bias + output + half);
                            store(result + place, followed(y, then, other, place));
                        }
                    }
                }
            }
        }
        _tile_release();
    }
}

#elif !BFLOAT16 && defined(__AVX2__)

namespace {

constexpr int BLOCK = 32;
// A panel has the inputs of so many rows, with each input's rows side by side.
constexpr int PANEL = 2 * LANES;
// The panels of so many rows stay in the second-level cache.
constexpr int64_t ROWS_AT_ONCE = 64;

// sums[output][row], with all sums in registers. While it works, the weights at `next` are on their way from memory.
template <int OUTPUTS, int VECTORS>
inline void multiply(const float* weight, const float* panel, int64_t inputs, const float* next, float (*sums)[PANEL]) {
    Floats own[OUTPUTS][VECTORS] = {};
    for (int64_t first = 0; first < inputs; first += 16) {
        if (next) prefetch(next + first * OUTPUTS, 16 * OUTPUTS);
#pragma GCC unroll 4
        for (int64_t at = first; at < first + 16; at++) {
            for (int output = 0; output < OUTPUTS; output++) {
                for (int part = 0; part < VECTORS; part++)
                    own[output][part] += load(panel + at * PANEL + part * LANES) * weight[output * inputs + at];
            }
        }
    }
    for (int output = 0; output < OUTPUTS; output++) {
        for (int part = 0; part < VECTORS; part++) store(sums[output] + part * LANES, own[output][part]);
    }
}

// Six outputs take twelve of AVX2's sixteen registers.
template <int VECTORS>
void multiply_block(const float* weight, const float* panel, int64_t inputs, bool prefetches, float (*sums)[PANEL]) {
    for (int first = 0; first < BLOCK; first += first < 24 ? 6 : 4) {
        const float *own = weight + first * inputs, *next = prefetches ? own + BLOCK * inputs : nullptr;
        (first < 24 ? multiply<6, VECTORS> : multiply<4, VECTORS>)(own, panel, inputs, next, sums + first);
    }
}

}  // namespace

extern "C" int has_linear() { return 1; }

// In vectors of floats.
extern "C" void linear(const float* x, int64_t rows, int64_t inputs, const float* weight, const float* bias,
                       int64_t outputs, int then, const float* other, float* result, int64_t result_stride,
                       int threads) {
#pragma omp parallel num_threads(threads)
    {
        // Each thread makes its own panels, and so waits for no other.
        thread_local std::vector<Floats> buffer;
        buffer.resize(std::max<size_t>(buffer.size(), ROWS_AT_ONCE / LANES * inputs));
        float* panels = reinterpret_cast<float*>(buffer.data());
        alignas(64) float sums[BLOCK][PANEL];
        for (int64_t first = 0; first < rows; first += ROWS_AT_ONCE) {
            int64_t count = std::min(ROWS_AT_ONCE, rows - first);
            // Spare places repeat the last row.
            for (int64_t row = 0; row < count; row += PANEL) {
                for (int line = 0; line < PANEL; line++) {
                    const float* from = x + (first + std::min(row + line, count - 1)) * inputs;
                    for (int64_t at = 0; at < inputs; at++) panels[row * inputs + at * PANEL + line] = from[at];
                }
            }
#pragma omp for schedule(static) nowait
            for (int64_t output = 0; output < outputs; output += BLOCK) {
                for (int64_t row = 0; row < count; row += PANEL) {
                    auto block = count - row > LANES ? multiply_block<2> : multiply_block<1>;
                    bool prefetches = row == 0 && output + BLOCK < outputs;
                    block(weight + output * inputs, panels + row * inputs, inputs, prefetches, sums);
                    for (int64_t line = 0; line < std::min<int64_t>(PANEL, count - row); line++) {
                        for (int part = 0; part < BLOCK; part += LANES) {
                            int64_t place = (first + row + line) * result_stride + output + part;
                            Floats y;
                            for (int at = 0; at < LANES; at++) y[at] = sums[part + at][line];
                            if (bias) y += load(bias + output + part);
                            store(result + place, followed(y, then, other, place));
                        }
                    }
                }
            }
        }
    }
}

#else

extern "C" int has_linear() { return 0; }

#endif
