#include "ggml-attn.h"

#include "ggml-attn-ladder.h"
#include "ggml-impl.h"

#include <cinttypes>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <numeric>

struct ggml_attn_version {
    const char * name;
    const char * number;
    int64_t      row_ratio;
    int64_t      channel_ratio;
    int          traits;
};

#define GGML_ATTN_ENTRY(name, ...) { #name, __VA_ARGS__ },
static const ggml_attn_version ladder[] = { GGML_ATTN_LADDER(GGML_ATTN_ENTRY) };

int ggml_attn_version_count(void) {
    return std::size(ladder);
}

const char * ggml_attn_version_name(int version) {
    return version >= 0 && version < ggml_attn_version_count() ? ladder[version].name : nullptr;
}

const char * ggml_attn_version_number(int version) {
    return ggml_attn_version_name(version) ? ladder[version].number : nullptr;
}

const char * ggml_attn_version_for(ggml_attn_use use) {
    return use == GGML_ATTN_USE_PROMPT ? "rotate" : "sketch";
}

bool ggml_attn_params_init(ggml_attn_params * params, const char * name) {
    for (int i = 0; i < ggml_attn_version_count(); ++i) {
        if (strcmp(ladder[i].name, name) == 0) {
            *params = {};
            params->version = i;
            params->window  = 64;
            params->spread  = 1.0f;
            return true;
        }
    }
    return false;
}

GGML_ATTRIBUTE_FORMAT(1, 2)
static const char * message(const char * format, ...) {
    static thread_local char text[256];

    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);

    return text;
}

static bool divides(int64_t a, int64_t b) {
    return a > 0 && b % a == 0;
}

static bool is_float(const ggml_tensor * t) {
    return t->type == GGML_TYPE_F32 || t->type == GGML_TYPE_F16;
}

static bool converts_to_float(const ggml_tensor * t) {
    return is_float(t) || ggml_get_type_traits(t->type)->to_float;
}

static bool same_rows(const ggml_tensor * k, const ggml_tensor * v) {
    return k->ne[1] == v->ne[1] && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3];
}

static bool is_list(const ggml_tensor * t, int64_t n_lists) {
    return t->type == GGML_TYPE_I32 && ggml_is_contiguous(t) && ggml_nrows(t) == n_lists;
}

static const char * check_operands(const ggml_attn_version & version,
        const ggml_tensor * q, const ggml_tensor * k, const ggml_tensor * v, const ggml_tensor * mask, const ggml_tensor * kv_rows) {
    for (const ggml_tensor * t : { q, k, v }) {
        const char * name = t == q ? "q" : t == k ? "k" : "v";

        if (t != q && (version.traits & GGML_ATTN_QUANTIZED) ? !converts_to_float(t) : !is_float(t)) {
            return message("%s does not take %s of type %s; use f16 or f32", version.name, name, ggml_type_name(t->type));
        }
        if (ggml_is_empty(t) || t->nb[0] != ggml_type_size(t->type)) {
            return message("%s must have contiguous rows, and at least one", name);
        }
    }
    if (q->ne[0] != k->ne[0]) {
        return message("the head sizes of q and k differ: %" PRId64 " and %" PRId64, q->ne[0], k->ne[0]);
    }
    if (!same_rows(k, v)) {
        return "k and v must have the same numbers of rows, heads and batches";
    }
    if (!divides(k->ne[2], q->ne[2])) {
        return message("the %" PRId64 " heads of k do not divide the %" PRId64 " of q", k->ne[2], q->ne[2]);
    }
    if (k->ne[3] != 1 && k->ne[3] != q->ne[3]) {
        return "k and v must have one batch, or as many as q";
    }
    if (mask && !(version.traits & GGML_ATTN_MASK)) {
        return message("%s takes no mask", version.name);
    }
    if (kv_rows && !(version.traits & GGML_ATTN_ROTATES)) {
        return message("%s takes no kv_rows", version.name);
    }
    if (kv_rows && (!mask || k->ne[3] != 1 || !is_list(kv_rows, q->ne[3]))) {
        return "kv_rows must be contiguous i32 of the shape [any, batches of q], and needs a mask and one batch of k";
    }
    if (mask && (mask->type != GGML_TYPE_F16 || !ggml_is_contiguous(mask) || mask->ne[0] != (kv_rows ? kv_rows->ne[0] : k->ne[1]) ||
                 mask->ne[1] < q->ne[1] || mask->ne[2] != 1 || (mask->ne[3] != 1 && mask->ne[3] != q->ne[3]))) {
        return "the mask must be contiguous f16 of the shape [rows of k, queries, 1, batches of q or 1]";
    }
    return nullptr;
}

// n is what n' has to divide
static const char * resolve(ggml_attn_params & p, int64_t n,
        const ggml_tensor * q, const ggml_tensor * k, const ggml_tensor * v, const ggml_tensor * mask, const ggml_tensor * kv_rows) {
    if (!ggml_attn_version_name(p.version)) {
        return message("the ladder has no version %d; use ggml_attn_params_init", p.version);
    }

    const ggml_attn_version & version = ladder[p.version];

    if (const char * error = check_operands(version, q, k, v, mask, kv_rows)) {
        return error;
    }

    const int64_t d = k->ne[0];

    if (version.traits & GGML_ATTN_ROTATES) {
        if (d & (d - 1)) {
            return message("%s needs a head size that is a power of two, not %" PRId64, version.name, d);
        }
        p.n_rows = p.n_channels = 0;
    }

    p.n_rows     = p.n_rows     ? p.n_rows     : n/std::gcd(n, version.row_ratio);
    p.n_channels = p.n_channels ? p.n_channels : d/std::gcd(d, version.channel_ratio);

    if (!divides(p.n_rows, n)) {
        return message("n' = %d does not divide n = %" PRId64 "; pass a divisor, or 0 for the default", p.n_rows, n);
    }
    if (!divides(p.n_channels, d)) {
        return message("d' = %d does not divide d = %" PRId64 "; pass a divisor, or 0 for the default", p.n_channels, d);
    }

    if (version.traits & GGML_ATTN_TILES) {
        if (q->ne[1] != 1 && !divides(n/p.n_rows, q->ne[1])) {
            return message("n/n' = %" PRId64 " does not divide the %" PRId64 " queries; pass one query or a multiple", n/p.n_rows, q->ne[1]);
        }
        if (!divides(d/p.n_channels, v->ne[0])) {
            return message("d/d' = %" PRId64 " does not divide the head size %" PRId64 " of v; pass another d'", d/p.n_channels, v->ne[0]);
        }
    }

    if (version.traits & GGML_ATTN_BLOCKS) {
        const bool sketches = version.traits & GGML_ATTN_SKETCHES;

        // without sketches, the ranking reads either fewer channels or fewer rows
        p.block = p.block ? p.block : p.n_channels < d && !sketches ? 1 : std::gcd(p.n_rows, 16);

        if (!divides(p.block, p.n_rows)) {
            return message("the block of %d rows does not divide n' = %d; pass a divisor, or 0 for the default", p.block, p.n_rows);
        }
        if (sketches && p.block > GGML_ATTN_SKETCH_BLOCK) {
            return message("%s takes blocks of up to %d rows, not %d", version.name, GGML_ATTN_SKETCH_BLOCK, p.block);
        }
        if (sketches && p.pooled) {
            return message("%s has no pooled rows; set pooled to 0", version.name);
        }
        if (p.window < 0) {
            return message("the window of %d rows is negative; pass 0 for none", p.window);
        }
    }

    if (p.scale == 0.0f) {
        p.scale = 1.0f/sqrtf(version.traits & GGML_ATTN_TILES ? p.n_channels : d);
    }

    return nullptr;
}

const char * ggml_attn_params_resolve(
        ggml_attn_params * params, const ggml_tensor * q, const ggml_tensor * k, const ggml_tensor * v, const ggml_tensor * mask) {
    return ggml_attn_params_resolve_rows(params, q, k, v, mask, nullptr);
}

const char * ggml_attn_params_resolve_rows(ggml_attn_params * params,
        const ggml_tensor * q, const ggml_tensor * k, const ggml_tensor * v, const ggml_tensor * mask, const ggml_tensor * kv_rows) {
    return resolve(*params, k->ne[1], q, k, v, mask, kv_rows);
}

// fills in the defaults of p
static ggml_tensor * new_transform(ggml_context * ctx, ggml_attn_params & p, int64_t n,
        ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * mask, ggml_tensor * kv_rows) {
    if (const char * error = resolve(p, n, q, k, v, mask, kv_rows)) {
        GGML_ABORT("transformed attention: %s", error);
    }

    ggml_tensor * result = ggml_new_tensor_4d(ctx, GGML_TYPE_F32, v->ne[0], q->ne[2], q->ne[1], q->ne[3]);

    ggml_set_op_params(result, &p, sizeof(p));

    result->op = GGML_OP_ATTN_TRANSFORM;
    result->src[GGML_ATTN_SRC_Q]    = q;
    result->src[GGML_ATTN_SRC_K]    = k;
    result->src[GGML_ATTN_SRC_V]    = v;
    result->src[GGML_ATTN_SRC_MASK] = mask;
    result->src[GGML_ATTN_SRC_ROWS] = kv_rows;

    return result;
}

ggml_tensor * ggml_attn_transform(
        ggml_context * ctx, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * mask, const ggml_attn_params * params) {
    return ggml_attn_transform_rows(ctx, q, k, v, mask, nullptr, params);
}

ggml_tensor * ggml_attn_transform_rows(ggml_context * ctx,
        ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * mask, ggml_tensor * kv_rows, const ggml_attn_params * params) {
    ggml_attn_params p = *params;

    ggml_tensor * result = new_transform(ctx, p, k->ne[1], q, k, v, mask, kv_rows);

    if (ladder[p.version].traits & GGML_ATTN_SKETCHES) {
        result->src[GGML_ATTN_SRC_SUMMARIES] = ggml_attn_sketch(ctx, k, p.block);
    } else if ((ladder[p.version].traits & GGML_ATTN_BLOCKS) && p.block > 1) {
        result->src[GGML_ATTN_SRC_SUMMARIES] = ggml_attn_summarize(ctx, k, p.pooled ? v : nullptr, p.block);
    }

    return result;
}

static int64_t summary_size(ggml_type type, const ggml_tensor * k, const ggml_tensor * v) {
    return 2*k->ne[0] + (type == GGML_TYPE_I16 ? k->ne[0] : v ? v->ne[0] : 0);
}

static void check_summaries(const ggml_tensor * summaries, const ggml_tensor * k, const ggml_tensor * v) {
    GGML_ASSERT(converts_to_float(k) && k->nb[0] == ggml_type_size(k->type));
    GGML_ASSERT(!v || (converts_to_float(v) && v->nb[0] == ggml_type_size(v->type) && same_rows(k, v)));

    GGML_ASSERT(ggml_is_contiguous(summaries));
    GGML_ASSERT(summaries->ne[0] == summary_size(summaries->type, k, v) && divides(summaries->ne[1], k->ne[1]));
    GGML_ASSERT(is_float(summaries) || (summaries->type == GGML_TYPE_I16 && !v && k->ne[1]/summaries->ne[1] <= GGML_ATTN_SKETCH_BLOCK));
    GGML_ASSERT(summaries->ne[2] == k->ne[2] && summaries->ne[3] == k->ne[3]);
}

ggml_tensor * ggml_attn_transform_listed(
        ggml_context * ctx, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v, ggml_tensor * summaries,
        ggml_tensor * rows, ggml_tensor * blocks, ggml_tensor * budgets, const ggml_attn_params * params) {
    check_summaries(summaries, k, params->pooled ? v : nullptr);

    GGML_ASSERT(k->ne[3] == 1);
    GGML_ASSERT(is_list(rows, q->ne[3]) && is_list(blocks, q->ne[3]));
    GGML_ASSERT(is_list(budgets, 1) && budgets->ne[0] == q->ne[3]);
    GGML_ASSERT(params->n_rows > 0 && params->block == k->ne[1]/summaries->ne[1]);

    ggml_attn_params p = *params;

    ggml_tensor * result = new_transform(ctx, p, p.n_rows, q, k, v, nullptr, nullptr);

    GGML_ASSERT(ladder[p.version].traits & GGML_ATTN_BLOCKS);
    GGML_ASSERT(is_float(summaries) == !(ladder[p.version].traits & GGML_ATTN_SKETCHES));

    result->src[GGML_ATTN_SRC_SUMMARIES] = summaries;
    result->src[GGML_ATTN_SRC_ROWS]      = rows;
    result->src[GGML_ATTN_SRC_BLOCKS]    = blocks;
    result->src[GGML_ATTN_SRC_BUDGETS]   = budgets;

    return result;
}

static ggml_tensor * new_summaries(ggml_context * ctx, ggml_type type, ggml_tensor * k, ggml_tensor * v, int block) {
    GGML_ASSERT(divides(block, k->ne[1]));

    ggml_tensor * result = ggml_new_tensor_4d(ctx, type, summary_size(type, k, v), k->ne[1]/block, k->ne[2], k->ne[3]);

    check_summaries(result, k, v);

    result->op     = GGML_OP_ATTN_SUMMARIZE;
    result->src[0] = k;
    result->src[1] = v;

    return result;
}

ggml_tensor * ggml_attn_summarize(ggml_context * ctx, ggml_tensor * k, ggml_tensor * v, int block) {
    return new_summaries(ctx, k->type == GGML_TYPE_F32 ? GGML_TYPE_F32 : GGML_TYPE_F16, k, v, block);
}

ggml_tensor * ggml_attn_sketch(ggml_context * ctx, ggml_tensor * k, int block) {
    return new_summaries(ctx, GGML_TYPE_I16, k, nullptr, block);
}

ggml_tensor * ggml_attn_summarize_listed(ggml_context * ctx, ggml_tensor * k, ggml_tensor * v, ggml_tensor * blocks, ggml_tensor * summaries) {
    check_summaries(summaries, k, v);

    GGML_ASSERT(is_list(blocks, 1));

    ggml_tensor * result = ggml_view_tensor(ctx, summaries);

    result->op     = GGML_OP_ATTN_SUMMARIZE;
    result->src[0] = k;
    result->src[1] = v;
    result->src[2] = blocks;
    result->src[3] = summaries;

    return result;
}
