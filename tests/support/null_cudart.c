// A CUDA runtime whose memory is the host's. It checks a launch against the device's limits, and
// runs nothing. Loaded first, it stands in for these functions of the real one.
#include <cuda_runtime_api.h>
#include <string.h>

int major, minor, multiprocessors, shared_bytes;  // of a multiprocessor; the test sets these
int launches;

static int block_shared_bytes(void) { return shared_bytes - 1024; }

cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0; }

cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = minor; break;
    case cudaDevAttrMultiProcessorCount: *value = multiprocessors; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = shared_bytes; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = block_shared_bytes(); break;
    default: return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, enum cudaFuncAttribute attribute, int value) {
  return value > block_shared_bytes() ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* kernel, int threads, size_t shared, unsigned flags) {
  *blocks = 1;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  ++launches;
  int fits = block.x * block.y * block.z <= 1024 && shared <= block_shared_bytes();
  int sized = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536;
  return fits && sized ? cudaSuccess : cudaErrorInvalidConfiguration;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared, cudaStream_t stream) {
  if (grid.x * grid.y * grid.z > multiprocessors) return cudaErrorCooperativeLaunchTooLarge;
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
