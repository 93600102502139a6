// Many dense tensors in one launch. Each block takes up to SPAN bytes of one of them.
#pragma once
#include "numbers.cuh"

enum Type : Index { FLOAT, HALF, BFLOAT, DOUBLE, OTHER };
struct Row { Index address, bytes, offset, first_block, type; };  // `offset` is its place in a flat copy

// This block's part of its tensor.
INLINE Row span_of(const Row* table, Index count) {
    Index low = 0, high = count;
    while (high - low > 1) {
        const Index middle = (low + high) / 2;
        (table[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    const Row row = table[low];
    const Index start = (blockIdx.x - row.first_block) * SPAN;
    return {row.address + start, min(Index(SPAN), row.bytes - start), row.offset + start, 0, row.type};
}
