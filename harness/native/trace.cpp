// Records every kernel, copy and fill that a process runs on the GPU, those inside CUDA graphs included.
//
// The driver loads this library when CUDA_INJECTION64_PATH names it. The file that GGML_KERNELS_TRACE names gets one
// line a launch, with tabs between: start and end in ns, grid x, y and z, block size, bytes moved, name.
// A last line, "end" and the number of records lost, shows that the trace is whole.

#include <cupti.h>
#include <cxxabi.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace {

// Each version of a record extends the one before, so the oldest that every supported toolkit declares will do.
using kernel_record = CUpti_ActivityKernel9;
using copy_record   = CUpti_ActivityMemcpy5;
using fill_record   = CUpti_ActivityMemset4;

constexpr size_t BUFFER_BYTES = 8 << 20;

std::mutex output_mutex;
FILE *     output = nullptr;
size_t     lost   = 0;

void require(CUptiResult result, const char * what) {
    if (result != CUPTI_SUCCESS) {
        const char * reason = "unknown error";
        cuptiGetResultString(result, &reason);
        fprintf(stderr, "CUPTI cannot %s: %s\n", what, reason);
        _Exit(1);
    }
}

void write_kernel(const kernel_record & kernel) {
    const char * name      = kernel.name ? kernel.name : "[unnamed]";
    char *       demangled = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
    fprintf(output, "%" PRIu64 "\t%" PRIu64 "\t%d\t%d\t%d\t%d\t0\t%s\n", kernel.start, kernel.end, kernel.gridX,
            kernel.gridY, kernel.gridZ, kernel.blockX * kernel.blockY * kernel.blockZ, demangled ? demangled : name);
    free(demangled);
}

template <typename Record> void write_transfer(const Record & record, const char * name) {
    fprintf(output, "%" PRIu64 "\t%" PRIu64 "\t0\t0\t0\t0\t%" PRIu64 "\t%s\n", record.start, record.end, record.bytes,
            name);
}

const char * copy_name(const copy_record & copy) {
    switch (copy.copyKind) {
        case CUPTI_ACTIVITY_MEMCPY_KIND_HTOD:
            return "[upload]";
        case CUPTI_ACTIVITY_MEMCPY_KIND_DTOH:
            return "[download]";
        default:
            return "[copy]";
    }
}

void write_record(const CUpti_Activity * record) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        write_kernel(*reinterpret_cast<const kernel_record *>(record));
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const auto & copy = *reinterpret_cast<const copy_record *>(record);
        write_transfer(copy, copy_name(copy));
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        write_transfer(*reinterpret_cast<const fill_record *>(record), "[fill]");
    }
}

void CUPTIAPI lend_buffer(uint8_t ** buffer, size_t * size, size_t * max_records) {
    *buffer      = static_cast<uint8_t *>(malloc(BUFFER_BYTES));
    *size        = *buffer ? BUFFER_BYTES : 0;
    *max_records = 0;
}

void CUPTIAPI drain_buffer(CUcontext context, uint32_t stream, uint8_t * buffer, size_t /*size*/, size_t used) {
    const std::lock_guard<std::mutex> lock(output_mutex);
    if (output) {
        CUpti_Activity * record = nullptr;
        while (used > 0 && cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) {
            write_record(record);
        }
        size_t dropped = 0;
        cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
        lost += dropped;
    }
    free(buffer);
}

void finish() {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    const std::lock_guard<std::mutex> lock(output_mutex);
    fprintf(output, "end\t%zu\n", lost);
    fclose(output);
    output = nullptr;
}

}  // namespace

// The driver calls this once, while CUDA starts.
extern "C" __attribute__((visibility("default"))) int InitializeInjection() {
    const char * path = getenv("GGML_KERNELS_TRACE");
    output            = path ? fopen(path, "w") : nullptr;
    if (!output) {
        fprintf(stderr, "GGML_KERNELS_TRACE must name a file that can be written\n");
        _Exit(1);
    }
    require(cuptiActivityRegisterCallbacks(lend_buffer, drain_buffer), "take buffers");
    require(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), "trace kernels");
    require(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY), "trace copies");
    require(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET), "trace fills");
    atexit(finish);
    return 1;
}
