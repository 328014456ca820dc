#include "llama-attn-settings.h"

#include "llama-ext.h"
#include "llama-impl.h"

#include <cstdlib>
#include <locale>
#include <mutex>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

namespace {

// all of the text as a number, whatever the locale
template <typename T>
std::optional<T> parse_number(const std::string & text) {
    std::istringstream in(text);
    in.imbue(std::locale::classic());

    T value;
    std::string rest;
    return in >> value && !(in >> rest) ? std::optional(value) : std::nullopt;
}

const char * parse_budget(const std::string & text, llama_attn_settings & settings) {
    if (text == "off" || text == "0") {
        return nullptr;
    }

    // a small count is more likely a mistake for its reciprocal
    if (const auto rows = parse_number<int32_t>(text); rows && *rows >= 16) {
        settings.rows = *rows;
        return nullptr;
    }

    const size_t slash = text.find('/');
    const double above = parse_number<double>(text.substr(0, slash)).value_or(0.0);
    const double below = slash == std::string::npos ? 1.0 : parse_number<double>(text.substr(slash + 1)).value_or(0.0);

    if (above <= 0.0 || above > below) {
        return "the budget must be a share of at most 1 (1/8, 0.125), a count of at least 16 rows (4096), or off";
    }

    settings.share = above/below;
    return nullptr;
}

const char * parse_min_length(const std::string & text, llama_attn_settings & settings) {
    const int32_t length = parse_number<int32_t>(text).value_or(-1);
    if (length < 0) {
        return "the minimum length must be a whole number of tokens, such as 8192";
    }

    settings.min_length = length;
    return nullptr;
}

const char * parse_prompt(const std::string & text, llama_attn_settings & settings) {
    settings.prompt = text == "on" || text == "1";
    return settings.prompt || text == "off" || text == "0" ? nullptr : "the switch for prompts must be on or off";
}

std::mutex mutex;

struct setting {
    const char * variable;
    const char * (*parse)(const std::string & text, llama_attn_settings & settings);

    std::string chosen; // empty until the setter is called

    const char * set(const char * text) {
        llama_attn_settings unused;
        if (const char * error = parse(text, unused)) {
            return error;
        }

        std::lock_guard<std::mutex> lock(mutex);
        chosen = text;
        return nullptr;
    }

    void read(llama_attn_settings & settings) const {
        std::lock_guard<std::mutex> lock(mutex);

        const char * text = chosen.empty() ? getenv(variable) : chosen.c_str();
        if (const char * error = text && *text ? parse(text, settings) : nullptr) {
            throw std::runtime_error(format("%s=%s: %s", variable, text, error));
        }
    }
};

setting budget     = { "LLAMA_ATTN_TRANSFORM",        parse_budget,     {} };
setting min_length = { "LLAMA_ATTN_TRANSFORM_MIN",    parse_min_length, {} };
setting prompt     = { "LLAMA_ATTN_TRANSFORM_PROMPT", parse_prompt,     {} };

}

llama_attn_settings llama_attn_settings::current() {
    static const bool legacy = [] {
        const char * value = getenv("GGML_CUDA_ATTN_TRANSFORM_LEGACY");
        return value != nullptr && atoi(value) != 0;
    }();

    llama_attn_settings settings;
    if (legacy) {
        return settings;
    }

    ::budget.read(settings);
    ::min_length.read(settings);
    ::prompt.read(settings);

    return settings;
}

const char * llama_attn_transform_set_budget(const char * text) {
    return budget.set(text);
}

const char * llama_attn_transform_set_min_length(const char * text) {
    return min_length.set(text);
}

const char * llama_attn_transform_set_prompt(const char * text) {
    return prompt.set(text);
}
