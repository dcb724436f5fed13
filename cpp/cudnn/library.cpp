#include "library.h"

#include <dlfcn.h>

namespace pylstm::cudnn {
namespace {

constexpr size_t kVersionsPerMajor = 10000;  // 9.19.0 is 91900

template <class Function>
void bind_function(Function& function, void* library, const std::string& path, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw Error(path + " is not cuDNN 9: it does not export " + name, 0);
}

}  // namespace

Library::Library(const std::string& path, bool loaded_only) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | (loaded_only ? RTLD_NOLOAD : 0));
  if (!library) {
    const char* reason = dlerror();
    throw Error(reason ? reason : path + " is not loaded", 0);
  }
#define PYLSTM_BIND(name, result, parameters) bind_function(name, library, path, "cudnn" #name);
  PYLSTM_CUDNN_FUNCTIONS(PYLSTM_BIND)
#undef PYLSTM_BIND
  const size_t version = GetVersion();
  if (version / kVersionsPerMajor != 9)
    throw Error(path + " is not cuDNN 9: its version is " + std::to_string(version), 0);
}

std::string Library::get_path() const {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(GetVersion), &info) ? info.dli_fname : "";
}

std::string Library::pop_last_error() const {
  char reason[1024];
  reason[0] = '\0';
  GetLastErrorString(reason, sizeof reason);
  reason[sizeof reason - 1] = '\0';
  return reason;
}

void Library::throw_error(const char* name, Status status) const {
  const std::string reason = pop_last_error();
  const int code = static_cast<int>(status);
  const std::string summary = std::string(name) + " failed with " + GetErrorString(status);
  throw Error(summary + " (" + std::to_string(code) + ")" + (reason.empty() ? "" : ": " + reason), code);
}

}  // namespace pylstm::cudnn
