#include <array>
#include <mutex>
#include <string>

#include "cuda/hardware.hpp"

namespace packmul::cuda {
namespace {

constexpr int most_devices = 256;

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw DeviceError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

// Its bound tells the host whether this machine code has warpgroups.
__global__ void __launch_bounds__(has_warpgroups ? 2 * warp_lanes : warp_lanes) nothing() {}

Card examine(int device) {
  cudaFuncAttributes attributes{};
  Card card{};
  check(cudaSetDevice(device), "open the device");
  check(cudaFuncGetAttributes(&attributes, nothing), "load the kernels");
  check(cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device),
        "examine the device");
  card.architecture = attributes.ptxVersion;
  card.has_warpgroups = attributes.maxThreadsPerBlock > warp_lanes;
  return card;
}

}  // namespace

const Card& card_of(int device) {
  static std::array<std::once_flag, most_devices> examined;
  static std::array<Card, most_devices> cards;
  std::call_once(examined.at(device), [=] { cards[device] = examine(device); });
  return cards[device];
}

void launch_entry(const void* kernel, const Launch& shape, std::size_t shared_bytes,
                  const void* arguments) {
  cudaLaunchAttribute starts_early{};
  starts_early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  starts_early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  if (shape.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launch so many blocks");
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks), shape.layers);
  config.blockDim = dim3(shape.threads);
  config.stream = static_cast<cudaStream_t>(shape.stream.handle);
  config.attrs = &starts_early;
  config.numAttrs = card_of(shape.stream.device).architecture >= 90 ? 1 : 0;
  void* addresses[]{const_cast<void*>(arguments)};
  check(cudaSetDevice(shape.stream.device), "open the device");
  if (shared_bytes > usual_shared_bytes) {
    config.dynamicSmemBytes = shared_bytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "give a kernel its shared memory");
  }
  check(cudaLaunchKernelExC(&config, kernel, addresses), "launch a kernel");
}

}  // namespace packmul::cuda
