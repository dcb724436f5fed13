#define PYLSTM_VNNI
#include "x86_512.h"

const pylstm::IntegerKernels pylstm::kAvx512Vnni = create_integer_table();
