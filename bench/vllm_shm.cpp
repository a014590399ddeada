// Compiles vLLM's shared-memory collectives, from its source, for a CPU with AVX2, where vLLM's build leaves
// them out. It is built with vLLM's compiler and flags, and loaded beside vLLM's other operators.
#include <torch/library.h>

#include "cpu/cpu_types.hpp"

namespace vec_op {

// Two of vLLM's AVX2 types lack the non-temporal loads and stores of its AVX-512 ones. Nothing else is
// missing.
struct StreamedFloats : FP32Vec16 {
  using FP32Vec16::FP32Vec16;

  StreamedFloats(const FP32Vec16& values) : FP32Vec16(values) {}
  StreamedFloats(bool, void* from)
      : FP32Vec16(_mm256_castsi256_ps(_mm256_stream_load_si256(static_cast<__m256i*>(from))),
                  _mm256_castsi256_ps(_mm256_stream_load_si256(static_cast<__m256i*>(from) + 1))) {}
};

struct StreamedBytes : INT8Vec64 {
  using INT8Vec64::INT8Vec64;

  StreamedBytes(bool, void* from) : INT8Vec64(static_cast<const void*>(zeros)) {
    reg_low = _mm256_stream_load_si256(static_cast<__m256i*>(from));
    reg_high = _mm256_stream_load_si256(static_cast<__m256i*>(from) + 1);
  }

  void nt_save(void* to) const {
    _mm256_stream_si256(static_cast<__m256i*>(to), reg_low);
    _mm256_stream_si256(static_cast<__m256i*>(to) + 1, reg_high);
  }

  static constexpr char zeros[64] = {};
};

}  // namespace vec_op

#define FP32Vec16 StreamedFloats
#define INT8Vec64 StreamedBytes
#include "cpu/shm.cpp"

TORCH_LIBRARY_FRAGMENT(_C, library) {
  const auto on_cpu = [](auto* function) { return torch::dispatch(torch::kCPU, function); };
  library.def("init_shm_manager", &init_shm_manager);
  library.def("join_shm_manager", &join_shm_manager);
  library.def("shm_allreduce(int group, Tensor! tensor) -> ()", on_cpu(&shm_allreduce));
  library.def("shm_all_gather(int group, Tensor input, Tensor! output) -> ()", on_cpu(&shm_all_gather));
  library.def("shm_gather(int group, Tensor input, Tensor[](a!)? outputs, int root) -> ()",
              on_cpu(&shm_gather));
  library.def("shm_send_tensor_list(int group, Tensor[](a) tensors, int peer) -> ()",
              on_cpu(&shm_send_tensor_list));
  library.def("shm_recv_tensor_list(int group, int peer) -> Tensor[](a)", &shm_recv_tensor_list);
}
