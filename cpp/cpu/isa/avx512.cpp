#include "x86_512.h"

const pylstm::Kernels pylstm::kAvx512 = create_kernel_table("avx512");
