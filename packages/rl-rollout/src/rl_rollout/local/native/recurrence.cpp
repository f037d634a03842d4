// One token's step through a convolution, or through a gated delta net or Mamba-2, on the states where they lie.

#include "vectors.h"

// States are [places, taps - 1, channels], the oldest input first. The weight is [taps, channels], and `bias` may be
// null. LANES divides the channels.
extern "C" void convolve(float* states, const int64_t* places, int64_t rows, int64_t channels, int64_t taps,
                         const Number* x, const float* weight, const float* bias, Number* output) {
    for (int64_t row = 0; row < rows; row++, x += channels, output += channels) {
        float* earlier = states + places[row] * (taps - 1) * channels;
        for (int64_t at = 0; at < channels; at += LANES) {
            Floats later = load(x + at), total = later * load(weight + (taps - 1) * channels + at);
            for (int64_t tap = taps - 2; tap >= 0; tap--) {
                Floats stored = load(earlier + tap * channels + at);
                store(earlier + tap * channels + at, later);
                total += stored * load(weight + tap * channels + at);
                later = stored;
            }
            store(output + at, bias ? total + load(bias + at) : total);
        }
    }
}

// The inputs are those of `ScanInputs`, contiguous and in float32. 32 divides the value size.
extern "C" void scan(float* states, const int64_t* places, int64_t rows, int64_t heads, int64_t sharing,
                     int64_t key_size, int64_t value_size, const float* query, const float* key, const float* value,
                     const float* decay, const float* strength, int delta, float* output, int threads) {
    constexpr int VECTORS = 32 / LANES;
#pragma omp parallel for num_threads(threads)
    for (int64_t line = 0; line < rows * heads; line++) {
        float* state = states + (places[line / heads] * heads + line % heads) * key_size * value_size;
        const float *q = query + line / sharing * key_size, *k = key + line / sharing * key_size;
        float fading = std::exp(decay[line]);
        // A state's columns don't depend on each other.
        for (int64_t first = 0; first < value_size; first += 32) {
            Floats writes[VECTORS] = {}, reads[VECTORS] = {};
            for (int64_t at = 0; delta && at < key_size; at++) {
                for (int part = 0; part < VECTORS; part++)
                    writes[part] += load(state + at * value_size + first + part * LANES) * k[at];
            }
            for (int part = 0; part < VECTORS; part++) {
                Floats wanted = load(value + line * value_size + first + part * LANES);
                writes[part] = (wanted - writes[part] * fading) * strength[line];
            }
            for (int64_t at = 0; at < key_size; at++) {
                for (int part = 0; part < VECTORS; part++) {
                    float* stored = state + at * value_size + first + part * LANES;
                    Floats changed = load(stored) * fading + writes[part] * k[at];
                    store(stored, changed);
                    reads[part] += changed * q[at];
                }
            }
            for (int part = 0; part < VECTORS; part++)
                store(output + line * value_size + first + part * LANES, reads[part]);
        }
    }
}
