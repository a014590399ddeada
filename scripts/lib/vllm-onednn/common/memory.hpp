// See memory_desc.hpp.
#pragma once

#include <map>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>

#include "memory_desc.hpp"

namespace dnnl::impl {

struct memory_storage_t {
  void set_data_handle(void* address) const {
    error::wrap_c_api(dnnl_memory_set_data_handle(memory, address),
                      "could not set a memory object's address");
  }

  dnnl_memory_t memory;
};

}  // namespace dnnl::impl

/// Has no members of its own: `this` is the library's handle.
struct dnnl_memory {
  dnnl::impl::memory_storage_t* memory_storage() { return &(kept<dnnl::impl::memory_storage_t>() = {this}); }

  const dnnl_memory_desc* md() {
    return &(kept<dnnl_memory_desc>() = {array(dnnl_query_dims), {{array(dnnl_query_strides)}}});
  }

 private:
  /// vLLM holds the pointers for as long as it holds the memory object.
  template <class View>
  View& kept() {
    static std::mutex mutex;
    static std::map<dnnl_memory_t, View> views;
    const std::lock_guard lock(mutex);
    return views[this];
  }

  /// Null if the descriptor has no such array.
  dnnl_dim_t* array(dnnl_query_t which) {
    const_dnnl_memory_desc_t descriptor = nullptr;
    dnnl::error::wrap_c_api(dnnl_memory_get_memory_desc(this, &descriptor), "could not get a descriptor");
    dnnl_dims_t* values = nullptr;
    return dnnl_memory_desc_query(descriptor, which, &values) == dnnl_success ? *values : nullptr;
  }
};
