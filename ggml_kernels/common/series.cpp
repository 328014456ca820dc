#include "series.h"

#include "../src/llama-attn-settings.h"
#include "../src/llama-ext.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace {

std::atomic<uint64_t> n_lossy_tokens{ 0 };

[[maybe_unused]] void add_if_off(std::vector<std::string> & off, const char * patch, const char * toggle) {
    const char * value = getenv(toggle);
    if (value != nullptr && atoi(value) != 0 && std::find(off.begin(), off.end(), patch) == off.end()) {
        off.push_back(patch);
    }
}

std::vector<std::string> lossy_settings() {
    llama_attn_settings attn;
    try {
        attn = llama_attn_settings::current();
    } catch (const std::runtime_error & error) {
        return { error.what() };
    }
    if (!attn.enabled() && !attn.prompt) {
        return {};
    }

    std::ostringstream flags;
    if (attn.enabled()) {
        flags << "--attn-transform ";
        (attn.rows > 0 ? flags << attn.rows : flags << attn.share) << ' ';
    }
    if (attn.prompt) {
        flags << "--attn-transform-prompt on ";
    }
    flags << "--attn-transform-min " << attn.min_length;
    return { flags.str() };
}

std::string list(const std::vector<std::string> & items) {
    std::string text;
    for (const std::string & item : items) {
        text += (text.empty() ? "" : ", ") + item;
    }
    return text.empty() ? "none" : text;
}

}

common_series common_series::current() {
    common_series series = { "ggml-kernels, built without its harness and so with no list of toggles", {}, lossy_settings() };

    // the harness writes this file from series.toml, into the build folder
#define SERIES_NAME(text)            series.name = text;
#define SERIES_TOGGLE(patch, toggle) add_if_off(series.patches_off, patch, toggle);
#include "series.inc"

    return series;
}

std::string common_series::to_string() const {
    return "series: " + name + "; patches off: " + list(patches_off) + "; lossy: " + list(lossy);
}

common_lossy_counter::common_lossy_counter(const llama_context * ctx) :
    ctx(ctx), before(llama_attn_transform_get_stats(ctx).n_tokens) {}

common_lossy_counter::~common_lossy_counter() {
    n_lossy_tokens += llama_attn_transform_get_stats(ctx).n_tokens - before;
}

std::string common_lossy_counter::to_metrics() {
    return "# HELP llamacpp:lossy_tokens_total Number of tokens decoded with lossy attention\n"
           "# TYPE llamacpp:lossy_tokens_total counter\n"
           "llamacpp:lossy_tokens_total " + std::to_string(n_lossy_tokens) + "\n"
           "# HELP llamacpp:lossy_prompt_tokens_total Number of prompt tokens read with lossy attention\n"
           "# TYPE llamacpp:lossy_prompt_tokens_total counter\n"
           "llamacpp:lossy_prompt_tokens_total " + std::to_string(llama_attn_transform_n_prompt_tokens()) + "\n";
}
