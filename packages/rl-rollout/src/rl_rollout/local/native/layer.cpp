// What a layer of Llama's kind does around its attention. All sizes are multiples of LANES, and tensors are contiguous.

#include <algorithm>
#include <vector>

#include "vectors.h"

extern "C" void normalise(const Number* x, int64_t lines, int64_t size, const Number* weight, float epsilon,
                          Number* output) {
    for (int64_t line = 0; line < lines; line++, x += size, output += size) {
        Floats squares = {};
        for (int64_t at = 0; at < size; at += LANES) squares += load(x + at) * load(x + at);
        float scale = 1 / std::sqrt(sum(squares) / size + epsilon);
        for (int64_t at = 0; at < size; at += LANES) store(output + at, load(x + at) * scale * load(weight + at));
    }
}

// In place. The first half of `sin` is negated already.
extern "C" void rotate(Number* x, int64_t rows, int64_t row_stride, int64_t heads, const Number* cos,
                       const Number* sin) {
    constexpr int HALF = KEY_SIZE / 2;
    for (int64_t row = 0; row < rows; row++, cos += KEY_SIZE, sin += KEY_SIZE) {
        for (int64_t head = 0; head < heads; head++) {
            Number* own = x + row * row_stride + head * KEY_SIZE;
            for (int at = 0; at < HALF; at += LANES) {
                Floats first = load(own + at), second = load(own + HALF + at);
                store(own + at, first * load(cos + at) + second * load(sin + at));
                store(own + HALF + at, second * load(cos + HALF + at) + first * load(sin + HALF + at));
            }
        }
    }
}

#if BFLOAT16 && defined(__AMX_BF16__) && defined(__linux__)

#include <sys/syscall.h>
#include <unistd.h>

namespace {

// Four tiles hold the sums of BLOCK outputs for BLOCK rows, and a step takes BLOCK inputs.
constexpr int BLOCK = 2 * LANES;
// The inputs of so many rows stay in the second-level cache.
constexpr int64_t ROWS_AT_ONCE = 256;

enum Then { NOTHING, SILU, MULTIPLY, ADD };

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

inline Floats silu(Floats x) {
    Floats small = exponential(x < 0 ? x : -x);
    return x * (x < 0 ? small : Floats{} + 1.f) / (1.f + small);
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
extern "C" int has_tiles() {
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

// A linear layer on AMX tiles, followed by `then`, with `other` if that takes one. BLOCK divides both of its sizes.
// With few rows the time goes to reading the weights, so they are read as they lie, and asked for a block ahead.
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
                            if (then == SILU) y = silu(y);
                            if (then == MULTIPLY) y *= load(other + place);
                            if (then == ADD) y += load(other + place);
                            store(result + place, y);
                        }
                    }
                }
            }
        }
        _tile_release();
    }
}

#else

extern "C" int has_tiles() { return 0; }

#endif
