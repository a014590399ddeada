#include "compute/cuda/emulation/language.h"
// The language comes first.
#include "compute/cuda/kernels.cu"

namespace collectives::detail::kernels {

COLLECTIVES_EMULATE(arg_max);
COLLECTIVES_EMULATE(attend_64);
COLLECTIVES_EMULATE(attend_128);
COLLECTIVES_EMULATE(attend_256);
COLLECTIVES_EMULATE(attend_512);
COLLECTIVES_EMULATE(attend_float16_prompt_64);
COLLECTIVES_EMULATE(attend_float16_prompt_128);
COLLECTIVES_EMULATE(attend_float32_prompt_64);
COLLECTIVES_EMULATE(attend_float32_prompt_128);
COLLECTIVES_EMULATE(embed);
COLLECTIVES_EMULATE(gated_activation);
COLLECTIVES_EMULATE(join_products);
COLLECTIVES_EMULATE(merge_shares);
COLLECTIVES_EMULATE(multiply_1);
COLLECTIVES_EMULATE(multiply_2);
COLLECTIVES_EMULATE(multiply_4);
COLLECTIVES_EMULATE(multiply_packed_1);
COLLECTIVES_EMULATE(multiply_packed_2);
COLLECTIVES_EMULATE(multiply_packed_4);
COLLECTIVES_EMULATE(rms_norm);
COLLECTIVES_EMULATE(rotate);
COLLECTIVES_EMULATE(split_rows);
COLLECTIVES_EMULATE(store_keys_and_values);
COLLECTIVES_EMULATE(unpack_rows);

}  // namespace collectives::detail::kernels
