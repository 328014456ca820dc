#pragma once

#include <cstdint>
#include <string>
#include <vector>

struct llama_context;

// what tells this build from upstream's, in this process
struct common_series {
    std::string              name;
    std::vector<std::string> patches_off;
    std::vector<std::string> lossy; // the settings that change the answers

    static common_series current();

    std::string to_string() const;

    template <typename Json> Json to_json() const {
        return Json{ { "name", name }, { "patches_off", patches_off }, { "lossy", lossy } };
    }
};

// adds the tokens that a context decodes with a lossy setting, while this lives, to the process's total
class common_lossy_counter {
  public:
    explicit common_lossy_counter(const llama_context * ctx);
    ~common_lossy_counter();

    // the total, and that of prompts, in Prometheus' text format
    static std::string to_metrics();

  private:
    const llama_context * ctx;
    const uint64_t        before;
};
