/* A GPU that is host memory and runs nothing.

   Preloaded into a process, this library stands in for the CUDA runtime, the driver and cuBLAS. It defines the calls
   whose answers torch or Triton read. launch.py adds the others, which only return success.

   NULL_GPU_COUNT is the number of devices (2), and NULL_GPU_CAPABILITY their compute capability (90). */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static int setting(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

static long capture_id; /* 0 while there is no capture. */

/* Streams, events, graphs and modules only have to differ from each other. */
static int new_handle(void *result) {
  static long last = 0x1000;
  *(long *)result = __sync_add_and_fetch(&last, 0x100);
  return cudaSuccess;
}

/* ---- What counters.py reads ---- */

#define LOG_SIZE (1 << 20)
const char *null_gpu_log[LOG_SIZE];
long null_gpu_launches, null_gpu_waits, null_gpu_copies = 1, null_gpu_flag = 1;

static int log_launch(const char *name) {
  null_gpu_log[__sync_fetch_and_add(&null_gpu_launches, 1) % LOG_SIZE] = name;
  return cudaSuccess;
}

/* ---- Devices, with an H100's properties ---- */

#define CAPABILITY setting("NULL_GPU_CAPABILITY", 90)
#define MEMORY (80ul << 30)
static __thread int current_device;

cudaError_t cudaGetDeviceCount(int *count) { *count = setting("NULL_GPU_COUNT", 2); return cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { current_device = device; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *spare, size_t *total) { *spare = *total = MEMORY; return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = 1; return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return cudaSuccess; }

const char *cudaGetErrorName(cudaError_t error) { return "null GPU error"; }
const char *cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorStreamCaptureUnsupported) return "operation not permitted when stream is capturing";
  if (error == cudaErrorStreamCaptureImplicit) return "operation would make the legacy stream depend on a capture";
  return error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : "null GPU error";
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "null GPU",
      .major = CAPABILITY / 10,
      .minor = CAPABILITY % 10,
      .totalGlobalMem = MEMORY,
      .memoryBusWidth = 5120,
      .l2CacheSize = 50 << 20,
      .unifiedAddressing = 1,
      .multiProcessorCount = 132,
      .warpSize = 32,
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .maxThreadsDim = {1024, 1024, 64},
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472,
  };
  return cudaSuccess;
}

static int attribute_value(enum cudaDeviceAttr attribute) {
  struct cudaDeviceProp p;
  cudaGetDeviceProperties(&p, 0);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrComputeCapabilityMinor: return p.minor;
    case cudaDevAttrGlobalMemoryBusWidth: return p.memoryBusWidth;
    case cudaDevAttrL2CacheSize: return p.l2CacheSize;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return p.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return p.maxGridSize[2];
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = attribute_value(attribute);
  return cudaSuccess;
}

/* ---- Memory. Pages that are never touched cost nothing, so a model of 80 GB fits. ---- */

#define PINNED (-1) /* In place of a device. */
struct block {
  char *start;
  size_t size;
  int device;
  struct block *next;
};
static struct block *blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t allocate(void **result, size_t size, int device) {
  size += 1; /* mmap refuses a size of 0. */
  *result = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*result == MAP_FAILED) return cudaErrorMemoryAllocation;
  struct block *block = malloc(sizeof *block);
  pthread_mutex_lock(&blocks_lock);
  *block = (struct block){*result, size, device, blocks};
  blocks = block;
  pthread_mutex_unlock(&blocks_lock);
  return cudaSuccess;
}

/* A freed block stays in the list with a size of 0, so that readers need no lock. */
static struct block *block_of(const void *pointer) {
  struct block *block = blocks;
  while (block && (uintptr_t)pointer - (uintptr_t)block->start >= block->size) block = block->next;
  return block;
}

cudaError_t cudaMalloc(void **result, size_t size) { return allocate(result, size, current_device); }
cudaError_t cudaHostAlloc(void **result, size_t size, unsigned flags) { return allocate(result, size, PINNED); }
cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaFree(void *pointer) {
  struct block *block = block_of(pointer);
  if (block) munmap(pointer, __sync_lock_test_and_set(&block->size, 0));
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *result, const void *pointer) {
  struct block *block = block_of(pointer);
  int on_device = block && block->device != PINNED;
  *result = (struct cudaPointerAttributes){
      .type = on_device ? cudaMemoryTypeDevice : block ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered,
      .device = on_device ? block->device : 0,
      .devicePointer = (void *)pointer,
      .hostPointer = (void *)pointer,
  };
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  /* A small copy is always made, so that a model that is cloned keeps its tables of indices. */
  if (null_gpu_copies || (kind == cudaMemcpyDeviceToDevice && size <= 1 << 20 && !capture_id)) {
    memmove(to, from, size);
  } else if (kind == cudaMemcpyDeviceToHost) {
    /* The host must not read stale memory. */
    memset(to, size == 1 && null_gpu_flag, size);
  }
  if (kind == cudaMemcpyHostToDevice) return log_launch("memcpy HtoD");
  return log_launch(kind == cudaMemcpyDeviceToHost ? "memcpy DtoH" : "memcpy DtoD");
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  if (null_gpu_copies) memset(to, value, size);
  return log_launch("memset");
}

/* ---- Streams, events and graph capture. As on a GPU, a wait or a query during a capture is an error. ---- */

static int capture_is_spoilt;
static __thread enum cudaStreamCaptureMode capture_mode;

static cudaError_t wait_for_device(void) {
  __sync_fetch_and_add(&null_gpu_waits, 1);
  capture_is_spoilt = capture_id != 0;
  return capture_id ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  /* torch 2.14 prepares a generator on the default stream, in the middle of a capture. */
  return capture_id && !stream && capture_mode == cudaStreamCaptureModeRelaxed ? cudaSuccess : wait_for_device();
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int rank) { return new_handle(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_handle(event); }

/* Autograd asks for this when a node of an earlier iteration, which ran on the default stream, is still alive. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return capture_id && !stream ? cudaErrorStreamCaptureImplicit : cudaSuccess;
}

/* Any positive time will do: Triton's autotuner divides by it. */
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { *ms = 10; return cudaSuccess; }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return capture_id && capture_mode != cudaStreamCaptureModeRelaxed ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  return new_handle(&capture_id);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  int was_spoilt = capture_is_spoilt;
  capture_id = capture_is_spoilt = 0;
  return was_spoilt ? cudaErrorStreamCaptureInvalidated : new_handle(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = capture_id ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  if (id) *id = capture_id;
  if (graph) *graph = (cudaGraph_t)capture_id;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

/* torch warns of a graph without nodes. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *result, cudaGraph_t graph, unsigned long long flags) {
  return new_handle(result);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return log_launch("graph"); }

/* ---- torch's kernels. Each launch is logged by name, and a grid that the hardware would refuse is refused. ---- */

/* An open hash table from a kernel's host function to its name, filled as torch's libraries load. */
#define NAME_BITS 19
static struct {
  const void *function;
  const char *name;
} names[1 << NAME_BITS];

static size_t slot_of(const void *function) {
  size_t slot = (uintptr_t)function * 0x9E3779B97F4A7C15ul >> (64 - NAME_BITS);
  while (names[slot].function && names[slot].function != function) slot = (slot + 1) % (1 << NAME_BITS);
  return slot;
}

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFunction(void **binary, const char *function, char *on_device, const char *name) {
  size_t slot = slot_of(function);
  names[slot].function = function;
  names[slot].name = name;
}

/* nvcc turns kernel<<<grid, block>>>(...) into a push, a pop and a launch. */
static __thread dim3 pushed_grid, pushed_block;
static __thread cudaError_t last_error;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed_grid = grid;
  pushed_block = block;
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed_grid;
  *block = pushed_block;
  *shared = 0;
  *stream = NULL;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *kernel, const void *function) {
  *kernel = (cudaKernel_t)function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **args, size_t shared,
                             cudaStream_t stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) {
    return last_error = cudaErrorInvalidConfiguration;
  }
  const char *name = names[slot_of(function)].name;
  return log_launch(name ? name : "kernel");
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void **args, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, args, shared, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **args) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, args, 0, NULL);
}

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *result, const void *function) {
  *result = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = CAPABILITY, .binaryVersion = CAPABILITY};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *function, int block,
                                                                   size_t shared, unsigned flags) {
  *count = 4;
  return cudaSuccess;
}

/* ---- The driver, for Triton, Inductor and torch's jiterator. A function's handle is its name. ---- */

enum { DRIVER_INVALID_VALUE = 1 };
enum { FUNCTION_MAX_THREADS = 0, FUNCTION_REGISTERS = 4 };

static int succeed(void) { return cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  void *defined = dlsym(RTLD_DEFAULT, name);
  *function = defined ? defined : succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

/* NVRTC looks here for the driver's private calls, and does without them if it is refused. */
int cuGetExportTable(const void **table, const void *id) { return DRIVER_INVALID_VALUE; }

int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return cudaSuccess; }
int cuDeviceGetAttribute(int *value, int which, int device) { return cudaDeviceGetAttribute(value, which, device); }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return cudaSuccess; }
int cuCtxGetCurrent(void **context) { *context = &current_device; return cudaSuccess; }
int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }
int cuGetErrorString(int error, const char **text) { *text = cudaGetErrorString(error); return cudaSuccess; }
int cuModuleLoad(void **module, const char *path) { return new_handle(module); }
int cuModuleLoadData(void **module, const void *image) { return new_handle(module); }
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = strdup(name); return cudaSuccess; }
int cuLaunchKernel(void *function) { return log_launch(function); }
int cuLaunchKernelEx(void *config, void *function) { return log_launch(function); }

int cuFuncGetAttribute(int *value, int which, void *function) {
  *value = which == FUNCTION_MAX_THREADS ? 1024 : which == FUNCTION_REGISTERS ? 32 : 0;
  return cudaSuccess;
}

/* Triton's launcher asks this of each argument, and so refuses a CPU tensor. */
int cuPointerGetAttribute(uintptr_t *result, int which, uintptr_t pointer) {
  if (!block_of((void *)pointer)) return DRIVER_INVALID_VALUE;
  *result = pointer;
  return cudaSuccess;
}

/* ---- cuBLAS: one launch for each product ---- */

#define PRODUCT(name) int name(void) { return log_launch(#name); }
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasLtMatmul)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasSgemv_v2)

int cublasCreate_v2(void **handle) { return new_handle(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *count) {
  *count = 1;
  return cudaSuccess;
}
