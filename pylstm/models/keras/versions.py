"""The first Keras version with each behavior that affects a prediction. pylstm follows the one that saved a model."""

KERAS_3 = (3,)
BIDIRECTIONAL_ZEROES_MASKED_STEPS = (2, 4)  # before, a masked step repeated the previous output
MULTI_HEAD_READS_MASKS = (2, 10)
MERGE_UNITES_MASKS = (3, 4)  # Keras 2 intersects them, and in 3.0 to 3.3 a layer with several inputs drops them
MULTI_HEAD_USES_FUSED_KERNEL = (3, 7)  # which averages the values for a query whose keys are all masked
MULTI_HEAD_CLEARS_MASKS = (3, 8)  # of its input tensors, so that later consumers of those see none
SOFTMAX_ZEROES_MASKED_ENTRIES = (3, 10)
MASK_ARGUMENT_PROPAGATES = (3, 11)  # as in Keras 2. In between, only the input tensor's own mask does.
ATTENTION_ZEROES_MASKED_WEIGHTS = (3, 16)
SPARSEMAX_SUMS_TO_ONE = (3, 16)  # before, that name meant another function
# In this release alone so far, recurrent layers and TimeDistributed obey a mask but do not propagate it.
RECURRENT_LAYERS_DROP_MASKS = (3, 16, 0)
