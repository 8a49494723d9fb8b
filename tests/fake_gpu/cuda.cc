// The double of CUDA's runtime and driver calls. A kernel that is launched takes its turn on its stream, in the
// emulator.
#include "cuda.h"

#include <cstring>
#include <map>
#include <string>
#include <string_view>

#include "cuda_runtime_api.h"
#include "sluice/tests/fake_gpu/control.h"
#include "sluice/tests/fake_gpu/emulator.h"
#include "sluice/tests/fake_gpu/memory.h"
#include "sluice/tests/fake_gpu/stream.h"

namespace sluice::fake_gpu {
namespace {

// As on a real GPU, a thread has no context until it sets its device.
thread_local bool has_context = false;

CUresult LoadLibrary(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*, void**,
                     unsigned) {
  constexpr uint32_t kFatBinaryMagic = 0xba55ed50;
  if (std::memcmp(image, &kFatBinaryMagic, sizeof(kFatBinaryMagic)) != 0) return CUDA_ERROR_INVALID_IMAGE;
  *library = static_cast<CUlibrary>(const_cast<void*>(image));
  return CUDA_SUCCESS;
}

// A kernel's handle is its name.
CUresult GetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  // After the magic number and the version come the sizes of the header and of the rest.
  const auto* image = reinterpret_cast<const char*>(library);
  uint64_t bytes = 0;
  std::memcpy(&bytes, image + 8, sizeof(bytes));
  if (FindKernel(name) == nullptr || std::string_view(image, bytes).find(name) == std::string_view::npos)
    return CUDA_ERROR_NOT_FOUND;
  *kernel = reinterpret_cast<CUkernel>(const_cast<char*>(name));
  return CUDA_SUCCESS;
}

CUresult LaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned threads,
                      unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream handle, void** parameters,
                      void**) {
  const std::string name = reinterpret_cast<const char*>(function);
  const EmulatedKernel& kernel = *FindKernel(name);
  Stream& stream = *reinterpret_cast<Stream*>(handle);
  if (!has_context || stream.device() != Stream::CurrentDevice()) return CUDA_ERROR_INVALID_CONTEXT;
  if (grid_x == 0 || grid_x > INT32_MAX || grid_y == 0 || grid_y > UINT16_MAX || grid_z * threads_y * threads_z != 1 ||
      threads == 0 || threads % 32 != 0 || threads > kernel.max_threads || shared_bytes > 48 << 10)
    return CUDA_ERROR_INVALID_VALUE;
  const Clock clock = stream.Launch({name});
  // The arguments do not say how much of each buffer is used, so each counts as a read of its first byte.
  for (const void* address : kernel.pointers_in(parameters[0])) {
    if (IsDeviceMemory(address)) Touch({address, 1, /*writes=*/false}, name, stream, clock);
  }
  stream.Drain();
  Emulate(kernel, parameters[0], {grid_x - (name == controls().broken_kernel ? 1 : 0), grid_y}, threads, shared_bytes);
  return CUDA_SUCCESS;
}

CUresult GetErrorString(CUresult, const char** text) {
  *text = "fake error";
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace sluice::fake_gpu

namespace fake = sluice::fake_gpu;

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                             unsigned long long,  // NOLINT(google-runtime-int)
                                             cudaDriverEntryPointQueryResult*) {
  const std::map<std::string, void*> functions = {
      {"cuGetErrorString", reinterpret_cast<void*>(static_cast<decltype(&cuGetErrorString)>(fake::GetErrorString))},
      {"cuLaunchKernel", reinterpret_cast<void*>(static_cast<decltype(&cuLaunchKernel)>(fake::LaunchKernel))},
      {"cuLibraryGetKernel", reinterpret_cast<void*>(static_cast<decltype(&cuLibraryGetKernel)>(fake::GetKernel))},
      {"cuLibraryLoadData", reinterpret_cast<void*>(static_cast<decltype(&cuLibraryLoadData)>(fake::LoadLibrary))}};
  *function = functions.contains(symbol) ? functions.at(symbol) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned) {
  fake::Pin(memory, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  fake::Unpin(memory);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = fake::Stream::CurrentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  fake::Stream::CurrentDevice() = device;
  fake::has_context = true;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const fake::Controls& controls = fake::controls();
  if (device < 0 || device >= controls.device_count) return cudaErrorInvalidDevice;
  *properties = {};
  properties->uuid.bytes[15] = static_cast<char>(controls.first_uuid + device);
  controls.name.copy(properties->name, sizeof(properties->name) - 1);
  properties->major = controls.generation;
  return cudaSuccess;
}
