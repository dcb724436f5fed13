#include "x86_256.h"

const pylstm::Kernels pylstm::kAvx2 = create_kernel_table("avx2");
