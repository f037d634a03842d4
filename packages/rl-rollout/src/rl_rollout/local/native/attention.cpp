// Decoding attention, straight from the pages.
//
// A page's keys are [size, PAGE], so a vector holds one number of several tokens. Its values are [PAGE, size].

#include <algorithm>
#include <vector>

#include "vectors.h"

static_assert(PAGE % LANES == 0);

namespace {

// So many of a value's vectors are summed in one go through the tokens. Their sums must fit the registers.
constexpr int VALUE_VECTORS = VALUE_SIZE % (4 * LANES) == 0 && 5 * GROUP < REGISTERS ? 4 : 2;

// The tokens of a page that one vector holds. Those from `first` up to `tokens` are seen.
struct Strip {
    const Number *keys, *values;
    int64_t first, tokens;
    Floats scores[GROUP];
};

// The tokens of a table's pages from `skipped` up to `tokens`.
void list_strips(std::vector<Strip>& strips, const Number* keys, const Number* values, const int64_t* table,
                 int64_t skipped, int64_t tokens, int head) {
    if (skipped >= tokens) return;
    for (int64_t first = skipped / LANES * LANES; first < tokens; first += LANES) {
        int64_t place = table[first / PAGE] * KEY_HEADS + head, token = first % PAGE;
        strips.push_back({keys + place * KEY_SIZE * PAGE + token, values + (place * PAGE + token) * VALUE_SIZE,
                          std::max<int64_t>(skipped - first, 0), std::min<int64_t>(tokens - first, LANES)});
    }
}

// cap * tanh(x / cap)
Floats capped(Floats x, float cap) {
    Floats fading = exponential((x < 0 ? x : -x) * (2 / cap)), size = cap * (1 - fading) / (1 + fading);
    return x < 0 ? -size : size;
}

// The queries that share a key head, against that head's tokens. `cap` may be 0, and `sinks` null.
void attend_head(const Number* query, std::vector<Strip>& strips, float scale, float cap, const float* sinks,
                 Number* output) {
    float queries[GROUP][KEY_SIZE];
    Floats tops[GROUP];
    for (int q = 0; q < GROUP; q++) {
        for (int at = 0; at < KEY_SIZE; at += LANES) store(queries[q] + at, load(query + q * KEY_SIZE + at) * scale);
        tops[q] = Floats{} + (sinks ? sinks[q] : -INFINITY);
    }
    Integers token;
    for (int at = 0; at < LANES; at++) token[at] = at;

    for (Strip& strip : strips) {
        if (&strip != &strips.back() && (&strip + 1)->keys != strip.keys + LANES)
            prefetch((&strip + 1)->keys, KEY_SIZE * PAGE);
        prefetch(strip.values, strip.tokens * VALUE_SIZE);
        // Two sums for each query, so that an addition needn't wait for the one before.
        Floats even[GROUP] = {}, odd[GROUP] = {};
        for (int at = 0; at < KEY_SIZE; at += 2) {
            Floats first = load(strip.keys + at * PAGE), second = load(strip.keys + (at + 1) * PAGE);
            for (int q = 0; q < GROUP; q++) even[q] += first * queries[q][at], odd[q] += second * queries[q][at + 1];
        }
        for (int q = 0; q < GROUP; q++) {
            Floats scores = cap ? capped(even[q] + odd[q], cap) : even[q] + odd[q];
            scores = (token >= int32_t(strip.first)) & (token < int32_t(strip.tokens)) ? scores : Floats{} - INFINITY;
            strip.scores[q] = scores;
            tops[q] = scores > tops[q] ? scores : tops[q];
        }
    }

    float totals[GROUP];
    for (int q = 0; q < GROUP; q++) {
        float top = tops[q][0];
        for (int at = 1; at < LANES; at++) top = tops[q][at] > top ? tops[q][at] : top;
        Floats total = {};
        for (Strip& strip : strips) total += strip.scores[q] = exponential(strip.scores[q] - top);
        totals[q] = sum(total) + (sinks ? std::exp(sinks[q] - top) : 0);
    }

    for (int first = 0; first < VALUE_SIZE; first += VALUE_VECTORS * LANES) {
        Floats sums[GROUP][VALUE_VECTORS] = {};
        for (const Strip& strip : strips) {
            for (int at = strip.first; at < strip.tokens; at++) {
                for (int part = 0; part < VALUE_VECTORS; part++) {
                    Floats value = load(strip.values + at * VALUE_SIZE + first + part * LANES);
                    for (int q = 0; q < GROUP; q++) sums[q][part] += value * strip.scores[q][at];
                }
            }
        }
        for (int q = 0; q < GROUP; q++) {
            for (int part = 0; part < VALUE_VECTORS; part++)
                store(output + q * VALUE_SIZE + first + part * LANES, sums[q][part] / totals[q]);
        }
    }
}

// A line of the array that `runner.py` makes for a step. The tables are offsets into `tables`.
struct Row {
    int64_t slot, prompt_table, prompt_skipped, prompt_tokens, own_table, own_skipped, own_tokens;
};

}  // namespace

// Stores each row's key and value, and attends. The inputs are [rows, heads, size], with these strides between rows.
extern "C" void attend(const Row* rows, int64_t count, const int64_t* tables, Number* keys, Number* values,
                       const Number* query, int64_t query_stride, const Number* key, int64_t key_stride,
                       const Number* value, int64_t value_stride, Number* output, float scale, float cap,
                       const float* sinks, int threads) {
#pragma omp parallel num_threads(threads)
    {
        std::vector<Strip> strips;
        // Neighbours have the same prompt, whose pages then stay in the core's cache.
#pragma omp for collapse(2) schedule(dynamic, 8)
        for (int head = 0; head < KEY_HEADS; head++) {
            for (int64_t index = 0; index < count; index++) {
                const Row& row = rows[index];
                int64_t place = row.slot / PAGE * KEY_HEADS + head, token = row.slot % PAGE;
                for (int at = 0; at < KEY_SIZE; at++)
                    keys[(place * KEY_SIZE + at) * PAGE + token] = key[index * key_stride + head * KEY_SIZE + at];
                std::memcpy(values + (place * PAGE + token) * VALUE_SIZE,
                            value + index * value_stride + head * VALUE_SIZE, VALUE_SIZE * sizeof(Number));
                strips.clear();
                list_strips(strips, keys, values, tables + row.prompt_table, row.prompt_skipped, row.prompt_tokens, head);
                list_strips(strips, keys, values, tables + row.own_table, row.own_skipped, row.own_tokens, head);
                attend_head(query + index * query_stride + head * GROUP * KEY_SIZE, strips, scale, cap,
                            sinks ? sinks + head * GROUP : nullptr, output + (index * KEY_HEADS + head) * GROUP * VALUE_SIZE);
            }
        }
    }
}
