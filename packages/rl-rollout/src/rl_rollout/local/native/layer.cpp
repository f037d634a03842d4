// What a layer of Llama's kind does around its attention. All sizes are multiples of LANES, and tensors are contiguous.

#include "vectors.h"

// The scale is `offset` + the weight.
extern "C" void normalise(const Number* x, int64_t lines, int64_t size, const Number* weight, float offset,
                          float epsilon, Number* output) {
    for (int64_t line = 0; line < lines; line++, x += size, output += size) {
        Floats squares = {};
        for (int64_t at = 0; at < size; at += LANES) squares += load(x + at) * load(x + at);
        float scale = 1 / std::sqrt(sum(squares) / size + epsilon);
        for (int64_t at = 0; at < size; at += LANES)
            store(output + at, load(x + at) * scale * (load(weight + at) + offset));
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
