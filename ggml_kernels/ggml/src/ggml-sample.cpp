#include "ggml-sample.h"

#include <cstddef>

// For each row, the elements of values at that row's indices.
static ggml_tensor * gather(ggml_context * ctx, ggml_tensor * values, ggml_tensor * indices) {
    ggml_tensor * picked = ggml_get_rows(ctx, ggml_reshape_3d(ctx, values, 1, values->ne[0], values->ne[1]), indices);
    return ggml_reshape_2d(ctx, picked, indices->ne[0], indices->ne[1]);
}

static ggml_tensor * columns(ggml_context * ctx, ggml_tensor * t, int64_t first, int64_t count) {
    return ggml_view_2d(ctx, t, count, t->ne[1], t->nb[1], first*sizeof(float));
}

// 1 where the weights before an element sum to less than this share of the row's, else 0.
static ggml_tensor * starts_below(ggml_context * ctx, ggml_tensor * weights, ggml_tensor * share) {
    ggml_tensor * sums  = ggml_cumsum(ctx, weights);
    ggml_tensor * bound = ggml_mul(ctx, columns(ctx, sums, sums->ne[0] - 1, 1), share);
    return ggml_step(ctx, ggml_add(ctx, ggml_sub(ctx, weights, sums), bound));
}

ggml_tensor * ggml_sample_tail(ggml_context * ctx, ggml_tensor * logits, ggml_tensor * top, ggml_tensor * settings) {
    const int64_t k      = top->ne[0];
    const int64_t n_rows = top->ne[1];

    GGML_ASSERT(ggml_is_matrix(logits) && logits->ne[0] <= 1 << 24 && logits->ne[1] == n_rows && k <= GGML_SAMPLE_MAX_K);
    GGML_ASSERT(settings->ne[0]*sizeof(float) == sizeof(ggml_sample_settings) && settings->ne[1] == n_rows);

    // The scheduler would upload each view of an input by itself.
    settings = ggml_cont(ctx, settings);
    const auto setting = [&](size_t offset) { return columns(ctx, settings, offset/sizeof(float), 1); };

    ggml_tensor * ids    = ggml_cast(ctx, top, GGML_TYPE_F32);
    ggml_tensor * values = ggml_clamp(ctx, gather(ctx, logits, top), -GGML_SAMPLE_MAX_LOGIT, GGML_SAMPLE_MAX_LOGIT);
    ggml_tensor * places = ggml_cumsum(ctx, ggml_fill(ctx, values, 1.0f)); // 1, 2, ... k

    ggml_tensor * by_id = ggml_argsort(ctx, ids, GGML_SORT_ORDER_ASC);
    ids    = gather(ctx, ids,    by_id);
    values = gather(ctx, values, by_id);

    ggml_tensor * by_value = ggml_argsort(ctx, values, GGML_SORT_ORDER_DESC);
    ids    = gather(ctx, ids,    by_value);
    values = gather(ctx, values, by_value);

    ggml_tensor * best = columns(ctx, values, 0, 1);

    // ARGSORT is not stable, so sort once more, by the number of larger distinct values and then by the place among the ids.
    ggml_tensor * previous = columns(ctx, ggml_concat(ctx, best, values, 0), 0, k);
    ggml_tensor * levels   = ggml_cumsum(ctx, ggml_step(ctx, ggml_sub(ctx, previous, values)));
    ggml_tensor * keys     = ggml_add(ctx, ggml_scale(ctx, levels, GGML_SAMPLE_MAX_K), gather(ctx, places, by_value));
    ids = gather(ctx, ids, ggml_argsort(ctx, keys, GGML_SORT_ORDER_ASC));

    ggml_tensor * relative = ggml_sub(ctx, values, best);
    ggml_tensor * beyond_k = ggml_sub(ctx, places, setting(offsetof(ggml_sample_settings, top_k)));
    ggml_tensor * in_top_k = ggml_step(ctx, ggml_scale_bias(ctx, beyond_k, -1.0f, 1.0f));
    ggml_tensor * in_top_p = starts_below(ctx, ggml_mul(ctx, ggml_exp(ctx, relative), in_top_k), setting(offsetof(ggml_sample_settings, top_p)));
    ggml_tensor * in_min_p = ggml_step(ctx, ggml_sub(ctx, relative, setting(offsetof(ggml_sample_settings, min_logit))));
    ggml_tensor * kept     = ggml_mul(ctx, ggml_mul(ctx, in_top_k, in_top_p), in_min_p);

    // The last token with any weight that starts below the draw. Rounded sums can never lead to a dropped one.
    ggml_tensor * tempered = ggml_div(ctx, relative, setting(offsetof(ggml_sample_settings, temperature)));
    ggml_tensor * weights  = ggml_mul(ctx, ggml_exp(ctx, tempered), kept);
    ggml_tensor * reached  = ggml_mul(ctx, starts_below(ctx, weights, setting(offsetof(ggml_sample_settings, uniform))), ggml_step(ctx, weights));
    ggml_tensor * drawn    = ggml_reshape_2d(ctx, ggml_argmax(ctx, ggml_mul(ctx, reached, places)), 1, n_rows);

    ggml_tensor * pairs = ggml_concat(ctx, ids, ggml_add(ctx, values, ggml_log(ctx, kept)), 0);
    return ggml_concat(ctx, pairs, gather(ctx, ids, drawn), 0);
}
