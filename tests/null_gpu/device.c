// A null CUDA device, preloaded in place of NVIDIA's libraries.
//
// Memory, streams and stream capture keep their rules, so PyTorch's real allocator, graphs and compiler run on it.
// Kernels compute nothing, and the host reads zeros. Any function that is not here returns success; see launch.py.
// NULL_CC (75, 80, 90), NULL_GIB, NULL_GPUS and NULL_DRIVER choose the card.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef void *Handle;
#define COUNT(array) ((int)(sizeof(array) / sizeof(*(array))))
#define RUNTIME_VERSION 13000

// ---- Counters, which the tests read and write through ctypes ----

long null_total;        // bytes of memory
long null_used;
long null_capability;   // such as 90
long null_launches;     // kernels outside any capture
long null_escaped;      // kernels that ran on another stream during a capture, and so are missing from its graph
long null_host_copies;  // copies to or from the host that were captured
long null_replays;
long null_dangling;     // replays that used a cuBLAS workspace which had been freed

static double setting(const char *name, double fallback) {
  const char *text = getenv(name);
  return text ? atof(text) : fallback;
}

__attribute__((constructor)) static void start(void) {
  null_total = setting("NULL_GIB", 80) * (1L << 30);
  null_capability = setting("NULL_CC", 90);
}

static long last_id = 4096;
static long new_id(void) { return __sync_add_and_fetch(&last_id, 16); }

// ---- Errors ----

static __thread int last_error;
static int fail(int error) { return last_error = error; }
int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = 0;
  return error;
}

const char *cudaGetErrorString(int error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "null error";
  }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

int cuGetErrorString(int error, const char **text) {
  *text = cudaGetErrorString(error);
  return 0;
}

// ---- Capture: a graph is a count of kernels, and the workspaces that they use ----

typedef struct {
  long nodes;
  long workspaces[64];
  int workspace_count;
} Graph;

static Graph *graph;
static Handle captured_streams[64];
static int captured_count, capture_broken;
static unsigned long long capture_id;
static __thread int capture_mode;

static int is_captured(Handle stream) {
  for (int i = 0; i < captured_count; i++)
    if (captured_streams[i] == stream) return 1;
  return 0;
}

static int break_capture(int error) {
  capture_broken = 1;
  return fail(error);
}

// An error, if this call is one that a capture forbids.
static int forbidden(const char *call) {
  if (!captured_count || capture_mode == cudaStreamCaptureModeRelaxed) return 0;
  fprintf(stderr, "[null] %s during capture\n", call);
  return break_capture(cudaErrorStreamCaptureUnsupported);
}

int null_launch(Handle stream) {
  if (is_captured(stream)) {
    if (capture_broken) return fail(cudaErrorStreamCaptureInvalidated);
    graph->nodes++;
  } else {
    null_launches++;
    null_escaped += captured_count > 0;
  }
  return 0;
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}

int cudaStreamBeginCapture(Handle stream, int mode) {
  graph = calloc(1, sizeof *graph);
  captured_streams[0] = stream;
  captured_count = 1;
  capture_broken = 0;
  capture_id++;
  return 0;
}

int cudaStreamIsCapturing(Handle stream, int *status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive + capture_broken : cudaStreamCaptureStatusNone;
  return 0;
}

int cudaStreamGetCaptureInfo(Handle stream, int *status, unsigned long long *id, Graph **current, Handle *nodes,
                             Handle *edges, size_t *node_count) {
  if (id) *id = is_captured(stream) ? capture_id : 0;
  if (current) *current = graph;
  if (node_count) *node_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamEndCapture(Handle stream, Graph **result) {
  captured_count = 0;
  *result = capture_broken ? NULL : graph;
  return capture_broken ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}

int cudaGraphGetNodes(Graph *recorded, Handle nodes, size_t *count) {
  *count = recorded->nodes;
  return 0;
}

int cudaGraphInstantiateWithFlags(Graph **executable, Graph *recorded, long flags) {
  *executable = recorded;
  return 0;
}

int cudaGraphExecDestroy(Graph *executable) { return forbidden("cudaGraphExecDestroy"); }

// ---- Memory: address space that is never touched ----

static struct {
  char *start;
  size_t size;
  long id;
} blocks[65536];
static int block_count;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int block_at(const void *address) {
  for (int i = 0; i < block_count; i++)
    if ((char *)address >= blocks[i].start && (char *)address < blocks[i].start + blocks[i].size) return i;
  return -1;
}

int cudaMalloc(void **address, size_t size) {
  if (forbidden("cudaMalloc")) return last_error;
  if (null_used + (long)size > null_total) return fail(cudaErrorMemoryAllocation);
  *address = mmap(NULL, size ? size : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  pthread_mutex_lock(&blocks_lock);
  blocks[block_count].start = *address;
  blocks[block_count].size = size;
  blocks[block_count++].id = new_id();
  null_used += size;
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

int cudaFree(void *address) {
  if (!address) return 0;
  if (forbidden("cudaFree")) return last_error;
  pthread_mutex_lock(&blocks_lock);
  int i = block_at(address);
  if (i >= 0) {
    munmap(address, blocks[i].size);
    null_used -= blocks[i].size;
    blocks[i] = blocks[--block_count];
  }
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
  *total = null_total;
  *available = null_total - null_used;
  return 0;
}

int cudaHostAlloc(void **address, size_t size, int flags) { return posix_memalign(address, 4096, size ? size : 1); }

int cudaFreeHost(void *address) {
  free(address);
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
  attributes->type = block_at(address) >= 0 ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  attributes->device = 0;
  attributes->devicePointer = address;
  attributes->hostPointer = NULL;
  return 0;
}

int cuPointerGetAttribute(void **value, int attribute, void *address) {
  const int device_pointer = 3;
  if (block_at(address) < 0) return cudaErrorInvalidValue;
  if (attribute == device_pointer) *value = address;
  return 0;
}

// The host reads zeros, but a lone 64-bit integer as 1, because counts are divided by.
int cudaMemcpyAsync(char *to, void *from, size_t size, int kind, Handle stream) {
  if (is_captured(stream)) {
    null_host_copies += kind != cudaMemcpyDeviceToDevice;
  } else if (kind == cudaMemcpyDeviceToHost) {
    memset(to, 0, size);
    to[0] = size == 8;
  }
  return null_launch(stream);
}

int cudaMemcpy(char *to, void *from, size_t size, int kind) {
  return forbidden("cudaMemcpy") ? last_error : cudaMemcpyAsync(to, from, size, kind, NULL);
}

int cudaMemsetAsync(void *address, int value, size_t size, Handle stream) { return null_launch(stream); }

int cudaGraphLaunch(Graph *recorded, Handle stream) {
  null_replays++;
  for (int w = 0; w < recorded->workspace_count; w++) {
    int alive = 0;
    for (int i = 0; i < block_count; i++) alive |= blocks[i].id == recorded->workspaces[w];
    null_dangling += !alive;
  }
  return 0;
}

// ---- Streams and events: an event remembers the capture in which it was recorded ----

typedef unsigned long long Event;

int cudaStreamGetPriority(Handle stream, int *priority) { return *priority = 0; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return 0;
}

int cudaStreamSynchronize(Handle stream) {
  return is_captured(stream) ? break_capture(cudaErrorStreamCaptureUnsupported) : 0;
}

int cudaDeviceSynchronize(void) { return captured_count ? break_capture(cudaErrorStreamCaptureUnsupported) : 0; }

int cudaEventCreateWithFlags(Event **event, int flags) {
  *event = calloc(1, sizeof **event);
  return 0;
}

int cudaEventDestroy(Event *event) {
  free(event);
  return 0;
}

int cudaEventRecord(Event *event, Handle stream) {
  *event = is_captured(stream) ? capture_id : 0;
  return 0;
}

int cudaEventCreate(Event **event) { return cudaEventCreateWithFlags(event, 0); }
int cudaEventRecordWithFlags(Event *event, Handle stream, int flags) { return cudaEventRecord(event, stream); }
int cudaEventQuery(Event *event) { return forbidden("cudaEventQuery"); }
int cudaEventSynchronize(Event *event) { return forbidden("cudaEventSynchronize"); }

int cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = 50;
  return 0;
}

// A stream that waits for a captured event joins the capture. The default stream may not.
int cudaStreamWaitEvent(Handle stream, Event *event, int flags) {
  if (!captured_count || *event != capture_id || is_captured(stream)) return 0;
  if (!stream) return break_capture(cudaErrorStreamCaptureImplicit);
  captured_streams[captured_count++] = stream;
  return 0;
}

// ---- The card ----

static int driver_version(void) { return setting("NULL_DRIVER", RUNTIME_VERSION); }

int cudaGetDeviceCount(int *count) {
  if (driver_version() < RUNTIME_VERSION) return fail(cudaErrorInsufficientDriver);
  *count = setting("NULL_GPUS", 1);
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .major = null_capability / 10, .minor = null_capability % 10, .totalGlobalMem = null_total,
      .multiProcessorCount = 132, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 232448,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 1 << 20, .memoryBusWidth = 5120,
  };
  sprintf(card->name, "Null sm_%ld", null_capability);
  return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  struct cudaDeviceProp card;
  cudaGetDeviceProperties(&card, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = card.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = card.multiProcessorCount; break;
    case cudaDevAttrWarpSize: *value = card.warpSize; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = card.maxThreadsPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = card.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = card.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = card.sharedMemPerMultiprocessor; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = card.regsPerBlock; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = card.memoryBusWidth; break;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: *value = 1500000; break;
    default: *value = 1;
  }
  return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(Handle device, unsigned *count) { return *count = 0; }

// Functions whose first argument receives a number, or a new handle.
#define GIVES_NUMBER(name, value) int name(int *result) { *result = (value); return 0; }
#define GIVES_HANDLE(name) int name(Handle *result) { *result = (Handle)new_id(); return 0; }

GIVES_NUMBER(cudaGetDevice, 0)
GIVES_NUMBER(cuDeviceGet, 0)
GIVES_NUMBER(cuCtxGetDevice, 0)
GIVES_NUMBER(cuDeviceGetCount, 1)
GIVES_NUMBER(nvmlDeviceGetCount_v2, setting("NULL_GPUS", 1))
GIVES_NUMBER(cudaDriverGetVersion, driver_version())
GIVES_NUMBER(cuDriverGetVersion, driver_version())
GIVES_NUMBER(cudaRuntimeGetVersion, RUNTIME_VERSION)
GIVES_NUMBER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)
GIVES_NUMBER(cufftCreate, 1)
GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cudaStreamCreateWithFlags)
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_HANDLE(cuModuleLoad)
GIVES_HANDLE(cuModuleLoadData)
GIVES_HANDLE(cuModuleLoadDataEx)
GIVES_HANDLE(cuModuleGetFunction)
GIVES_HANDLE(cublasLtCreate)
GIVES_HANDLE(cusolverDnCreateParams)

// ---- Kernels: each way of launching one only notes its stream ----

static __thread Handle configured_stream;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, Handle stream) {
  configured_stream = stream;
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, Handle *stream) {
  *grid = *block = (dim3){1, 1, 1};
  *shared = 0;
  *stream = configured_stream;
  return 0;
}

int __cudaGetKernel(Handle *kernel, Handle function) {
  *kernel = function;
  return 0;
}

Handle __cudaRegisterFatBinary(Handle binary) { return binary; }

int cudaLaunchKernel(Handle kernel, dim3 grid, dim3 block, void **arguments, size_t shared, Handle stream) {
  return null_launch(stream);
}

int __cudaLaunchKernel(Handle kernel, dim3 grid, dim3 block, void **arguments, size_t shared, Handle stream) {
  return null_launch(stream);
}

int cudaLaunchKernelExC(cudaLaunchConfig_t *config, Handle kernel, void **arguments) {
  return null_launch(config->stream);
}

int cuLaunchKernel(Handle kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared, Handle stream) {
  return null_launch(stream);
}

typedef struct {
  unsigned sizes[7];
  Handle stream;
} DriverLaunch;

int cuLaunchKernelEx(DriverLaunch *config) { return null_launch(config->stream); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, Handle kernel) {
  memset(attributes, 0, 64);  // the part that every version of the struct has
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = null_capability;
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, Handle kernel) {
  const int max_threads = 0, registers = 4;
  *value = attribute == max_threads ? 1024 : attribute == registers ? 32 : 0;
  return 0;
}

// ---- Looking functions up by name ----

static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = succeed;
  if (status) *status = 0;
  return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = !*function;
  return 0;
}

int cuGetExportTable(void **table, void *id) { return cudaErrorNotSupported; }

// ---- cuBLAS, cuSOLVER and cuFFT: they can't be set up in a capture, and a captured call keeps its workspace ----

typedef struct {
  Handle stream;
} Library;

int cublasCreate_v2(Library **library) {
  *library = calloc(1, sizeof **library);
  return forbidden("cublasCreate") != 0;
}

int cusolverDnCreate(Library **library) { return cublasCreate_v2(library); }

int cublasSetStream_v2(Library *library, Handle stream) {
  library->stream = stream;
  return 0;
}

int cublasSetWorkspace_v2(Library *library, void *workspace, size_t size) {
  int i = block_at(workspace);
  if (is_captured(library->stream) && i >= 0 && graph->workspace_count < COUNT(graph->workspaces))
    graph->workspaces[graph->workspace_count++] = blocks[i].id;
  return 0;
}

int cublasGetMathMode(Library *library, int *mode) { return *mode = 0; }
int cublasGetPointerMode_v2(Library *library, int *mode) { return *mode = 0; }

int cublasLtMatmulAlgoGetHeuristic(Handle library, Handle operation, Handle a, Handle b, Handle c, Handle d,
                                   Handle preference, int wanted, Handle results, int *found) {
  *found = 1;
  return 0;
}

int cufftXtMakePlanMany(int plan, int rank, long *sizes, long *in_sizes, long in_stride, long in_distance, int in_type,
                        long *out_sizes, long out_stride, long out_distance, int out_type, long batch, size_t *work) {
  *work = 1 << 20;
  return forbidden("cufftMakePlan") != 0;
}
