// Decoding attention, straight from the pages.
//
// A page's keys are [size, PAGE], so one vector holds a number of each of its tokens. Its values are [PAGE, size].

#include <vector>

#include "vectors.h"

static_assert(PAGE == LANES);

namespace {

constexpr int VALUE_VECTORS = VALUE_SIZE / LANES;

struct Page {
    int64_t place;  // Among the pages of all heads.
    int64_t tokens;
    Floats scores[GROUP];
};

// The first `tokens` tokens of a table's pages.
void list_pages(std::vector<Page>& pages, const int64_t* table, int64_t tokens, int head) {
    for (; tokens > 0; tokens -= PAGE) pages.push_back({*table++ * KEY_HEADS + head, tokens < PAGE ? tokens : PAGE});
}

// The queries that share a key head, against that head's pages.
void attend_head(const Number* query, const Number* keys, const Number* values, std::vector<Page>& pages, float scale,
                 Number* output) {
    float queries[GROUP][KEY_SIZE];
    Floats tops[GROUP];
    for (int q = 0; q < GROUP; q++) {
        for (int at = 0; at < KEY_SIZE; at += LANES) store(queries[q] + at, load(query + q * KEY_SIZE + at) * scale);
        tops[q] = Floats{} - INFINITY;
    }
    Integers token;
    for (int at = 0; at < PAGE; at++) token[at] = at;

    for (Page& page : pages) {
        if (&page != &pages.back()) prefetch(keys + (&page + 1)->place * KEY_SIZE * PAGE, KEY_SIZE * PAGE);
        prefetch(values + page.place * PAGE * VALUE_SIZE, page.tokens * VALUE_SIZE);
        // Two sums for each query, so that an addition needn't wait for the one before.
        Floats even[GROUP] = {}, odd[GROUP] = {};
        const Number* key = keys + page.place * KEY_SIZE * PAGE;
        for (int at = 0; at < KEY_SIZE; at += 2) {
            Floats first = load(key + at * PAGE), second = load(key + (at + 1) * PAGE);
            for (int q = 0; q < GROUP; q++) even[q] += first * queries[q][at], odd[q] += second * queries[q][at + 1];
        }
        for (int q = 0; q < GROUP; q++) {
            Floats scores = page.scores[q] = token < int32_t(page.tokens) ? even[q] + odd[q] : Floats{} - INFINITY;
            tops[q] = scores > tops[q] ? scores : tops[q];
        }
    }

    float totals[GROUP];
    for (int q = 0; q < GROUP; q++) {
        float top = tops[q][0];
        for (int at = 1; at < PAGE; at++) top = tops[q][at] > top ? tops[q][at] : top;
        Floats total = {};
        for (Page& page : pages) total += page.scores[q] = exponential(page.scores[q] - top);
        totals[q] = sum(total);
    }

    Floats sums[GROUP][VALUE_VECTORS] = {};
    for (const Page& page : pages) {
        for (int at = 0; at < page.tokens; at++) {
            for (int part = 0; part < VALUE_VECTORS; part++) {
                Floats value = load(values + (page.place * PAGE + at) * VALUE_SIZE + part * LANES);
                for (int q = 0; q < GROUP; q++) sums[q][part] += value * page.scores[q][at];
            }
        }
    }
    for (int q = 0; q < GROUP; q++) {
        for (int part = 0; part < VALUE_VECTORS; part++, output += LANES) store(output, sums[q][part] / totals[q]);
    }
}

// A line of the array that `runner.py` makes for a step. The tables are offsets into `tables`.
struct Row {
    int64_t slot, prompt_table, prompt_tokens, own_table, own_tokens;
};

}  // namespace

// Stores each row's key and value, and attends. The inputs are [rows, heads, size], with these strides between rows.
extern "C" void attend(const Row* rows, int64_t count, const int64_t* tables, Number* keys, Number* values,
                       const Number* query, int64_t query_stride, const Number* key, int64_t key_stride,
                       const Number* value, int64_t value_stride, Number* output, float scale, int threads) {
#pragma omp parallel num_threads(threads)
    {
        std::vector<Page> pages;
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
                pages.clear();
                list_pages(pages, tables + row.prompt_table, row.prompt_tokens, head);
                list_pages(pages, tables + row.own_table, row.own_tokens, head);
                attend_head(query + index * query_stride + head * GROUP * KEY_SIZE, keys, values, pages, scale,
                            output + (index * KEY_HEADS + head) * GROUP * VALUE_SIZE);
            }
        }
    }
}
