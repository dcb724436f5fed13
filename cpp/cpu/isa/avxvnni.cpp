#define PYLSTM_VNNI
#include "x86_256.h"

const pylstm::IntegerKernels pylstm::kAvxVnni = create_integer_table();
