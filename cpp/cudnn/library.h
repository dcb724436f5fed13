// cuDNN, loaded at run time, and ownership of what it creates.
#pragma once

#include <unistd.h>

#include <stdexcept>
#include <string>

#include "api.h"

namespace pylstm::cudnn {

struct Error : std::runtime_error {
  Error(const std::string& message, int status) : std::runtime_error(message), status(status) {}

  // Whether cuDNN only rejected these settings, so that another algorithm or layout may work.
  bool is_unsupported() const {
    const auto category = static_cast<Status>(status - status % kStatusesPerCategory);
    return category == Status::kNotSupported;
  }

  int status;  // cuDNN's, or 0 if the library could not be loaded
};

// A copyable table of functions. The library is never unloaded: its exit handlers and other users depend on it.
class Library : public Api {
 public:
  // `path` goes to dlopen. With `loaded_only`, only a library that the process has already loaded is accepted.
  Library(const std::string& path, bool loaded_only);

  // The file that was loaded.
  std::string get_path() const;

  template <class Function, class... Arguments>
  void call_checked(const char* name, Function Api::* function, Arguments... arguments) const {
    pop_last_error();  // not every failure sets a reason, so discard any older one
    const Status status = (this->*function)(arguments...);
    if (status != Status::kSuccess) throw_error(name, status);
  }

 private:
  std::string pop_last_error() const;
  [[noreturn]] void throw_error(const char* name, Status status) const;
};

#define PYLSTM_CALL(library, name, ...) (library).call_checked("cudnn" #name, &Api::name, __VA_ARGS__)

template <class Raw, Status (*Api::*create)(Raw*), Status (*Api::*destroy)(Raw)>
class OwnedResource {
 public:
  OwnedResource(const Library& library, const char* creator) : destroy_(library.*destroy) {
    library.call_checked(creator, create, &raw_);
  }
  OwnedResource(const OwnedResource&) = delete;
  OwnedResource& operator=(const OwnedResource&) = delete;
  ~OwnedResource() {
    if (getpid() == owner_) destroy_(raw_);  // a forked child must not call into CUDA
  }
  Raw get() const { return raw_; }

 private:
  Raw raw_ = nullptr;
  Status (*destroy_)(Raw);
  pid_t owner_ = getpid();
};

// Belongs to the GPU that was current when it was created, and serves one thread at a time.
class Handle : public OwnedResource<RawHandle, &Api::Create, &Api::Destroy> {
 public:
  explicit Handle(const Library& library) : OwnedResource(library, "cudnnCreate"), library_(library) {}

  // Every later call with this handle, size queries included, refers to `stream`.
  void set_stream(uintptr_t stream) { PYLSTM_CALL(library_, SetStream, get(), reinterpret_cast<RawStream>(stream)); }

 private:
  Library library_;
};

#define PYLSTM_DESCRIPTOR(name, Raw)                                                       \
  struct name : OwnedResource<Raw, &Api::Create##name, &Api::Destroy##name> {              \
    explicit name(const Library& library) : OwnedResource(library, "cudnnCreate" #name) {} \
  }
PYLSTM_DESCRIPTOR(RNNDescriptor, RawRnn);
PYLSTM_DESCRIPTOR(RNNDataDescriptor, RawData);
PYLSTM_DESCRIPTOR(TensorDescriptor, RawTensor);
PYLSTM_DESCRIPTOR(DropoutDescriptor, RawDropout);
#undef PYLSTM_DESCRIPTOR

}  // namespace pylstm::cudnn
