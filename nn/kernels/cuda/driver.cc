#include "sluice/nn/kernels/cuda/driver.h"

#include <map>
#include <mutex>
#include <stdexcept>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "c10/util/Exception.h"
#include "cuda.h"
#include "cuda_runtime_api.h"

// The fat binary that the build makes of all_kernels.cu.
extern "C" const unsigned char sluice_cuda_kernels[];

namespace sluice::kernels::cuda {
namespace {

// Asks the runtime for a function of the driver, so that the binary also starts on a host that has no driver.
template <typename Function>
Function* DriverFunction(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* function = nullptr;
  const cudaError_t error = cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableLegacyStream, nullptr);
  if (error != cudaSuccess || function == nullptr) throw std::runtime_error(absl::StrCat("CUDA's driver lacks ", name));
  return reinterpret_cast<Function*>(function);
}

void Check(CUresult result, std::string_view action, std::string_view object) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  DriverFunction<decltype(cuGetErrorString)>("cuGetErrorString")(result, &reason);
  throw c10::AcceleratorError(
      {__func__, __FILE__, __LINE__}, result,
      absl::StrCat("CUDA cannot ", action, " ", object, ": ", reason == nullptr ? "unknown error" : reason));
}

// A kernel's handle serves every device. The driver loads its code onto one at the first launch there.
CUkernel FindKernel(const char* name) {
  static CUlibrary library = [] {
    CUlibrary loaded = nullptr;
    Check(DriverFunction<decltype(cuLibraryLoadData)>("cuLibraryLoadData")(&loaded, sluice_cuda_kernels, nullptr,
                                                                           nullptr, 0, nullptr, nullptr, 0),
          "load", "Sluice's kernels");
    return loaded;
  }();
  // By the address of the name, which is a literal.
  thread_local std::map<const char*, CUkernel> found;
  CUkernel& kernel = found[name];
  if (kernel != nullptr) return kernel;
  // The driver needs a current context, which a new thread lacks until the runtime is told to set its device.
  if (int device = 0; cudaGetDevice(&device) == cudaSuccess) cudaSetDevice(device);
  Check(DriverFunction<decltype(cuLibraryGetKernel)>("cuLibraryGetKernel")(&kernel, library, name), "find", name);
  return kernel;
}

}  // namespace

void Launch(const char* name, const Grid& grid, const void* args, void* stream) {
  static auto* const kLaunch = DriverFunction<decltype(cuLaunchKernel)>("cuLaunchKernel");
  void* parameters[] = {const_cast<void*>(args)};
  Check(kLaunch(reinterpret_cast<CUfunction>(FindKernel(name)), grid.blocks_x, grid.blocks_y, 1, grid.threads, 1, 1,
                grid.shared_bytes, static_cast<CUstream>(stream), parameters, nullptr),
        "launch", name);
}

void Pin(void* memory, size_t bytes) {
  if (const cudaError_t error = cudaHostRegister(memory, bytes, cudaHostRegisterDefault); error != cudaSuccess)
    throw std::runtime_error(absl::StrCat("CUDA cannot pin ", bytes, " bytes of host memory: error ", error));
}

void Unpin(void* memory) { cudaHostUnregister(memory); }

const DeviceProperties& PropertiesOf(int device) {
  static std::mutex mutex;
  static auto* const kKnown = new std::map<int, DeviceProperties>;
  const std::scoped_lock lock(mutex);
  const auto [entry, fresh] = kKnown->try_emplace(device);
  if (cudaDeviceProp properties = {}; fresh && cudaGetDeviceProperties(&properties, device) == cudaSuccess)
    entry->second = {properties.name, properties.major};
  return entry->second;
}

}  // namespace sluice::kernels::cuda
