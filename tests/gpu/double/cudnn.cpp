// A double of libcudnn.so.9's LSTM and GRU calls. Where the real library's behaviour is unconfirmed, it refuses.
#include <cstring>

#include "cudnn_compute.h"
#include "cudnn_descriptors.h"
#include "cudnn_reserve.h"

// cudnn.py's machine, which knows the memory and the streams, and may turn any call into a failure.
struct Hooks {
  int (*holds_gil)();
  int (*version)();
  int (*device)();
  int (*layout_seed)(int algorithm);
  int (*report)(const char* name, int algorithm, int layout, int steps, int batch, int layers, int directions, int math,
                uintptr_t stream);
  int (*may_access)(const void* address, size_t bytes, int write, uintptr_t stream);
  int (*is_current)(uintptr_t stream);
};
static Hooks hooks;

namespace {

// Counts a call's threads: a handle serves one at a time, and nothing promises more of a descriptor.
struct InUse {
  explicit InUse(int& user_count)
      : user_count(user_count), is_exclusive(__atomic_add_fetch(&user_count, 1, __ATOMIC_SEQ_CST) == 1) {}
  ~InUse() { __atomic_sub_fetch(&user_count, 1, __ATOMIC_SEQ_CST); }
  int& user_count;
  const bool is_exclusive;
};

WeightLayout get_layout(const Rnn& rnn) { return {rnn, hooks.layout_seed(rnn.algorithm)}; }

// As in the real library, small_h needs several times the standard algorithm's, and a part is there for any batch.
size_t get_workspace_bytes(const Rnn& rnn, const Data& x, int mode) {
  const size_t gates = size_t{1} * x.steps * x.batch() * rnn.gates() * rnn.hidden * rnn.directions();
  return (gates * (rnn.algorithm == kSmallH ? 4 : 1) * (1 + mode) + get_layout(rnn).elements) * get_item_size(rnn.type);
}

bool is_ready(const Handle* handle) {
  return handle && handle->device == hooks.device() && hooks.is_current(handle->stream);
}

int report(const char* name, const Handle& handle, const Rnn& rnn, const Data& x) {
  return hooks.report(name, rnn.algorithm, x.layout, x.steps, x.batch(), rnn.layers, rnn.directions(), rnn.math,
                      handle.stream);
}

int check_batch(const Handle* handle, const Rnn* rnn, int mode, const Data* x) {
  REQUIRE(is_ready(handle) && rnn && x && x->batch() && (mode == kInference || mode == kTraining));
  REQUIRE(x->type == rnn->type && x->width == rnn->input && (x->layout != kPacked) == (rnn->flags == 1));
  REQUIRE(*std::min_element(x->lengths.begin(), x->lengths.end()) > 0 && x->batch() <= 65535);
  REQUIRE(1.0 * x->steps * x->batch() * std::max(rnn->input, rnn->gates() * rnn->hidden * rnn->directions()) < 0x1p31);
  SUPPORTED(rnn->algorithm == kStandard || !x->is_ragged());
  return 0;
}

bool is_state(const Tensor* tensor, const Rnn& rnn, int batch, int width) {
  return tensor && tensor->type == rnn.type && tensor->shape == std::vector<int>{rnn.cells(), batch, width} &&
         tensor->strides == std::vector<int>{batch * width, width, 1};
}

size_t get_state_bytes(const Rnn& rnn, const Data& x, int width) {
  return get_item_size(rnn.type) * rnn.cells() * x.batch() * width;
}

// What the forward call and the two backward calls all require.
int check_call(const Handle* handle, const Rnn* rnn, int mode, const int32_t* device_lengths, const Data* x,
               const Data* y, const Tensor* h, size_t weight_bytes, size_t work_bytes, size_t reserve_bytes) {
  if (int status = check_batch(handle, rnn, mode, x)) return status;
  REQUIRE(!hooks.holds_gil() && !device_lengths && rnn->dropout && rnn->dropout->is_set);
  REQUIRE(y && y->type == rnn->type && y->layout == x->layout && y->steps == x->steps);
  REQUIRE(y->lengths == x->lengths && y->width == rnn->directions() * rnn->output);
  REQUIRE(is_state(h, *rnn, x->batch(), rnn->output));
  const WeightLayout layout = get_layout(*rnn);
  REQUIRE(weight_bytes >= layout.elements * get_item_size(rnn->type) &&
          work_bytes >= get_workspace_bytes(*rnn, *x, mode));
  REQUIRE(reserve_bytes == (mode == kTraining ? Reserve::bytes(layout, *x) : 0));
  return 0;
}

struct Use {
  const void* address;
  size_t bytes;
  bool write;
  uintptr_t start() const { return reinterpret_cast<uintptr_t>(address); }
};

int check_uses(std::initializer_list<Use> uses, uintptr_t stream) {
  for (const Use& use : uses) {
    if (!use.address) continue;
    REQUIRE(use.start() % 16 == 0);
    if (!hooks.may_access(use.address, use.bytes, use.write, stream)) return kExecutionFailed;
    for (const Use& other : uses) {
      const bool overlap = use.start() < other.start() + other.bytes && other.start() < use.start() + use.bytes;
      REQUIRE(&use == &other || !use.write || !overlap);
    }
  }
  return 0;
}

int check_memory(const Job& job, Use reserve, uintptr_t stream) {
  const size_t item = get_item_size(job.rnn.type);
  const size_t h = get_state_bytes(job.rnn, job.x_data, job.rnn.output),
               c = get_state_bytes(job.rnn, job.x_data, job.rnn.hidden);
  const int status = check_uses({{job.x, job.x_data.bytes(), false},
                                 {job.y, job.y_data.bytes(), true},
                                 {job.hx, h, false},
                                 {job.hy, h, true},
                                 {job.cx, c, false},
                                 {job.cy, c, true},
                                 {job.weights, job.layout.elements * item, false},
                                 {job.work, job.work_bytes, true},
                                 reserve},
                                stream);
  if (status) return status;
  for (const Block& gap : job.layout.gaps) {  // new memory is poisoned, and a guessed offset would land in one
    const char* start = static_cast<const char*>(job.weights) + gap.offset * item;
    REQUIRE(std::all_of(start, start + gap.columns * item, [](char byte) { return !byte; }));
  }
  return 0;
}

void describe(const Rnn& rnn, const Block& block, const void* weights, Tensor* tensor, void** address) {
  if (tensor) *tensor = {rnn.type, {1, block.rows, block.columns}, {block.rows * block.columns, block.columns, 1}};
  if (address) *address = block.rows ? (char*)weights + block.offset * get_item_size(rnn.type) : nullptr;
}

}  // namespace

extern "C" {

void doubleConnect(const Hooks* new_hooks) { hooks = *new_hooks; }

size_t cudnnGetVersion() { return hooks.version(); }
int cudnnCreate(Handle** handle) { return *handle = new Handle{hooks.device(), 0, 0}, 0; }
int cudnnDestroy(Handle* handle) { return delete handle, 0; }

int cudnnSetStream(Handle* handle, uintptr_t stream) {
  REQUIRE(handle);
  return handle->stream = stream, 0;
}

int cudnnSetDropoutDescriptor(Dropout* dropout, Handle* handle, float p, void* states, size_t bytes,
                              unsigned long long) {
  REQUIRE(dropout && is_ready(handle) && p == 0 && !states && !bytes);
  return dropout->is_set = true, 0;
}

int cudnnGetRNNWeightSpaceSize(Handle* handle, Rnn* rnn, size_t* bytes) {
  REQUIRE(is_ready(handle) && rnn && bytes);
  return *bytes = get_layout(*rnn).elements * get_item_size(rnn->type), 0;
}

int cudnnGetRNNWeightParams(Handle* handle, Rnn* rnn, int cell, size_t bytes, const void* weights, int id,
                            Tensor* matrix_tensor, void** matrix, Tensor* bias_tensor, void** bias) {
  REQUIRE(is_ready(handle) && rnn && weights && cell >= 0 && cell < rnn->cells());
  REQUIRE(id >= 0 && id < rnn->blocks());
  WeightLayout layout = get_layout(*rnn);
  REQUIRE(bytes >= layout.elements * get_item_size(rnn->type));
  describe(*rnn, layout.at(cell, id, false), weights, matrix_tensor, matrix);
  describe(*rnn, layout.at(cell, id, true), weights, bias_tensor, bias);
  return 0;
}

int cudnnGetRNNTempSpaceSizes(Handle* handle, Rnn* rnn, int mode, Data* x, size_t* work, size_t* reserve) {
  if (int status = check_batch(handle, rnn, mode, x)) return status;
  if (int status = report("workspace", *handle, *rnn, *x)) return status;
  if (reserve) *reserve = mode == kTraining ? Reserve::bytes(get_layout(*rnn), *x) : 0;
  return *work = get_workspace_bytes(*rnn, *x, mode), 0;
}

int cudnnRNNForward(Handle* handle, Rnn* rnn, int mode, const int32_t* device_lengths, Data* x_data, const void* x,
                    Data* y_data, void* y, Tensor* h, const void* hx, void* hy, Tensor* c, const void* cx, void* cy,
                    size_t weight_bytes, const void* weights, size_t work_bytes, void* work, size_t reserve_bytes,
                    void* reserve) {
  if (int status =
          check_call(handle, rnn, mode, device_lengths, x_data, y_data, h, weight_bytes, work_bytes, reserve_bytes))
    return status;
  const InUse handle_use(handle->user_count), rnn_use(rnn->user_count);
  REQUIRE(handle_use.is_exclusive && rnn_use.is_exclusive && x && y && weights && work &&
          !reserve == (mode == kInference));
  REQUIRE(rnn->cell == kLstm ? is_state(c, *rnn, x_data->batch(), rnn->hidden) : !c && !cx && !cy);
  Job job{*rnn, *x_data, *y_data, get_layout(*rnn), x, hx, cx, weights, y, hy, cy, work, work_bytes};
  if (int status = report(reserve ? "training" : "forward", *handle, *rnn, *x_data)) return status;
  if (int status = check_memory(job, {reserve, reserve_bytes, true}, handle->stream)) return status;
  memset(work, 0xFF, work_bytes);
  compute(job);
  if (!reserve) return 0;
  Reserve& header = *static_cast<Reserve*>(reserve);
  header = {Reserve::kAfterForward,
            Reserve::hash_batch(*x_data),
            hash_bytes(y, y_data->bytes()),
            hash_bytes(hx, get_state_bytes(*rnn, *x_data, rnn->output)),
            hash_bytes(cx, get_state_bytes(*rnn, *x_data, rnn->hidden)),
            hash_bytes(weights, weight_bytes)};
  return memcpy(header.x(job.layout), x, x_data->bytes()), 0;
}

// It consumes the reserve space: a second call on the real library gives another dx.
int cudnnRNNBackwardData_v8(Handle* handle, Rnn* rnn, const int32_t* device_lengths, Data* y_data, const void* y,
                            const void* dy, Data* x_data, void* dx, Tensor* h, const void* hx, const void* dhy,
                            void* dhx, Tensor* c, const void* cx, const void* dcy, void* dcx, size_t weight_bytes,
                            const void* weights, size_t work_bytes, void* work, size_t reserve_bytes, void* reserve) {
  if (int status = check_call(handle, rnn, kTraining, device_lengths, x_data, y_data, h, weight_bytes, work_bytes,
                              reserve_bytes))
    return status;
  const InUse handle_use(handle->user_count), rnn_use(rnn->user_count);
  REQUIRE(handle_use.is_exclusive && rnn_use.is_exclusive && y && dy && dx && dhy && dhx && weights && work && reserve);
  REQUIRE(rnn->cell == kLstm ? is_state(c, *rnn, x_data->batch(), rnn->hidden) && dcy && dcx
                             : !c && !cx && !dcy && !dcx);
  if (int status = report("backward data", *handle, *rnn, *x_data)) return status;
  const size_t y_bytes = y_data->bytes(), h_bytes = get_state_bytes(*rnn, *x_data, rnn->output),
               c_bytes = get_state_bytes(*rnn, *x_data, rnn->hidden);
  const int status = check_uses({{y, y_bytes, false},
                                 {dy, y_bytes, false},
                                 {dx, x_data->bytes(), true},
                                 {hx, h_bytes, false},
                                 {dhy, h_bytes, false},
                                 {dhx, h_bytes, true},
                                 {cx, c_bytes, false},
                                 {dcy, c_bytes, false},
                                 {dcx, c_bytes, true},
                                 {weights, weight_bytes, false},
                                 {work, work_bytes, true},
                                 {reserve, reserve_bytes, true}},
                                handle->stream);
  if (status) return status;

  Reserve& header = *static_cast<Reserve*>(reserve);
  REQUIRE(header.stage == Reserve::kAfterForward);
  REQUIRE(header.lengths == Reserve::hash_batch(*x_data) && header.weights == hash_bytes(weights, weight_bytes));
  REQUIRE(header.y == hash_bytes(y, y_bytes) && header.hx == hash_bytes(hx, h_bytes) &&
          header.cx == hash_bytes(cx, c_bytes));
  const WeightLayout layout = get_layout(*rnn);
  Job replay{*rnn,    *x_data, *y_data, layout, header.x(layout), hx, cx, weights,
             nullptr, nullptr, nullptr, work,   work_bytes};
  const Gradients gradients{dy, dhy, dcy, dx, dhx, dcx, header.d_weights()};
  std::fill_n(header.d_weights(), layout.elements, 0.0);
  memset(work, 0xFF, work_bytes);
  compute(replay, &gradients);
  return header.stage = Reserve::kAfterBackwardData, 0;
}

int cudnnRNNBackwardWeights_v8(Handle* handle, Rnn* rnn, int add_or_set, const int32_t* device_lengths, Data* x_data,
                               const void* x, Tensor* h, const void* hx, Data* y_data, const void* y,
                               size_t weight_bytes, void* d_weights, size_t work_bytes, void* work,
                               size_t reserve_bytes, void* reserve) {
  if (int status = check_call(handle, rnn, kTraining, device_lengths, x_data, y_data, h, weight_bytes, work_bytes,
                              reserve_bytes))
    return status;
  const InUse handle_use(handle->user_count), rnn_use(rnn->user_count);
  REQUIRE(handle_use.is_exclusive && rnn_use.is_exclusive && x && y && d_weights && work && reserve);
  SUPPORTED(add_or_set == kAdd);
  if (int status = report("backward weights", *handle, *rnn, *x_data)) return status;
  const size_t y_bytes = y_data->bytes(), h_bytes = get_state_bytes(*rnn, *x_data, rnn->output);
  const int status = check_uses({{x, x_data->bytes(), false},
                                 {y, y_bytes, false},
                                 {hx, h_bytes, false},
                                 {d_weights, weight_bytes, true},
                                 {work, work_bytes, true},
                                 {reserve, reserve_bytes, true}},
                                handle->stream);
  if (status) return status;

  Reserve& header = *static_cast<Reserve*>(reserve);
  const WeightLayout layout = get_layout(*rnn);
  REQUIRE(header.stage == Reserve::kAfterBackwardData);
  REQUIRE(header.lengths == Reserve::hash_batch(*x_data) && !memcmp(header.x(layout), x, x_data->bytes()));
  REQUIRE(header.y == hash_bytes(y, y_bytes) && header.hx == hash_bytes(hx, h_bytes));
  memset(work, 0xFF, work_bytes);
  dispatch_type(*rnn, [&](auto zero) {
    auto* sums = static_cast<decltype(zero)*>(d_weights);
    for (size_t k = 0; k < layout.elements; ++k) sums[k] = decltype(zero)(sums[k] + header.d_weights()[k]);
  });
  return 0;
}

}  // extern "C"
