// vLLM includes two of oneDNN's private headers, to change a memory object's address, rows and stride in
// place. An installed oneDNN lacks them, so these offer the same members through the public interface.
#pragma once

#include <oneapi/dnnl/dnnl.h>

/// Points into the library's own descriptor, so nothing here depends on that one's layout.
struct dnnl_memory_desc {
  dnnl_dim_t* dims;
  struct {
    struct {
      dnnl_dim_t* strides;
    } blocking;
  } format_desc;
};
