// A stand-in for the CUDA runtime's memory, stream and event calls, backed by host memory.
//
// Work queued on a stream runs as late as CUDA's rules allow, so a missing wait reads stale
// bytes on every run instead of once in a million. Kernel launches are counted and dropped;
// kernels.py supplies their results.
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

constexpr int kDevices = 2;
constexpr int kPollsBeforeDone = 4;  // a polled event completes in the end, as on hardware
constexpr size_t kPoisonLimit = 64 << 20;
enum Error { kOk = 0, kOutOfMemory = 2, kInitError = 3, kInvalidDevice = 101,
             kNotReady = 600, kAlreadyRegistered = 712, kNotRegistered = 713 };
enum Memory { kPageable = 0, kPinned = 1, kDevice = 2 };
enum Schedule { kLazy = 0, kSideFirst = 1, kEager = 2 };
// Same order as Counts in __init__.py.
enum Counter { kCalls, kContexts, kH2D, kH2DBytes, kH2DPageable, kD2H, kD2D, kKernels, kHostWaits,
               kPinnedAllocs, kPinnedBytes, kRegistrations, kPossibleWaits, kCounters };
struct Failure { int code = kOk, times = 0; };

struct Stream {
  bool side = false;
  unsigned flags = 0;
  uint64_t queued = 0, done = 0;
  std::deque<std::function<void()>> work;
};
struct Event { Stream* stream = nullptr; uint64_t position = 0; int polls = 0; };
struct Block { size_t size; Memory kind; int device; };

struct State {
  std::recursive_mutex lock;
  std::map<char*, Block> blocks;
  std::vector<Stream*> streams;
  Stream defaults[kDevices];
  int64_t counts[kCounters] = {};
  int64_t pinned_limit = INT64_MAX;
  Schedule schedule = kLazy;
  std::map<std::string, Failure> failures;
};
State& S = *new State;  // never destroyed: torch frees memory during exit
pid_t owner = 0;
bool forked_after_init = false;
thread_local int current_device = 0;
thread_local int64_t thread_launches = 0;
thread_local int64_t thread_waits = 0;
thread_local int last_error = kOk;

void count(Counter c, int64_t n = 1) {
  S.counts[c] += n;
  if (c == kHostWaits) thread_waits++;
}
void touch_context() { S.counts[kContexts] |= 1 << current_device; }

void start() {
  if (owner) return;
  owner = getpid();
  pthread_atfork(nullptr, nullptr, [] { forked_after_init = true; });
}

#define ENTER                                      \
  if (forked_after_init) return kInitError;        \
  std::lock_guard<std::recursive_mutex> g(S.lock); \
  start();                                         \
  count(kCalls)

// The error that `fail_next` has arranged for this call, if any.
int arranged(const char* call) {
  Failure& failure = S.failures[call];
  if (!failure.times) return kOk;
  failure.times--;
  return last_error = failure.code;
}

Stream* resolve(void* handle) {
  return uintptr_t(handle) <= 2 ? &S.defaults[current_device] : static_cast<Stream*>(handle);
}

void run_until(Stream* s, uint64_t position) {
  while (s->done < position) {
    auto step = std::move(s->work.front());
    s->work.pop_front();
    step();
    s->done++;
  }
}
void drain(Stream* s) { run_until(s, s->queued); }
void drain_all() {
  for (Stream* s : S.streams) drain(s);
  for (Stream& s : S.defaults) drain(&s);
}

void enqueue(Stream* s, std::function<void()> step) {
  s->work.push_back(std::move(step));
  s->queued++;
  if (S.schedule == kEager || (S.schedule == kSideFirst && s->side)) drain(s);
}

Block find(const void* p) {
  auto it = S.blocks.upper_bound((char*)p);
  if (it != S.blocks.begin() && (char*)p < (--it)->first + it->second.size) return it->second;
  return {0, kPageable, -2};
}

int track(void* p, size_t size, Memory kind) {
  if (kind == kPinned) {
    if (S.counts[kPinnedBytes] + int64_t(size) > S.pinned_limit) return last_error = kOutOfMemory;
    S.counts[kPinnedBytes] += size;
    count(kPinnedAllocs);
  }
  touch_context();
  S.blocks[(char*)p] = {size, kind, current_device};
  return kOk;
}

size_t untrack(void* p) {
  auto it = S.blocks.find((char*)p);
  if (it == S.blocks.end()) return 0;
  drain_all();
  size_t size = it->second.size;
  if (it->second.kind == kPinned) S.counts[kPinnedBytes] -= size;
  S.blocks.erase(it);
  return size;
}

int allocate(void** out, size_t size, Memory kind) {
  *out = nullptr;
  if (!size) return kOk;
  void* p = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (p == MAP_FAILED) return kOutOfMemory;
  if (int error = track(p, size, kind)) { munmap(p, size); return error; }
  memset(p, 0xCD, std::min(size, kPoisonLimit));
  *out = p;
  return kOk;
}

int release(void* p) {
  if (size_t size = untrack(p)) munmap(p, size);
  return kOk;
}

void write_later(Stream* s, void* dst, const void* src, size_t n) {
  if (S.schedule == kEager) { memmove(dst, src, n); return; }
  auto staged = std::make_shared<std::string>((const char*)src, n);
  enqueue(s, [=] { memcpy(dst, staged->data(), n); });
}

int copy(void* dst, const void* src, size_t n, Stream* s) {
  touch_context();
  Memory to = find(dst).kind, from = find(src).kind;
  if (to == kDevice && from != kDevice) {
    count(kH2D); count(kH2DBytes, n);
    if (from == kPageable) count(kH2DPageable);
    // CUDA may wait for the stream here. Counted but not done, so that nothing can rely on it.
    if (from == kPageable && s->done < s->queued) count(kPossibleWaits);
  } else if (from == kDevice) {
    count(to == kDevice ? kD2D : kD2H);
  }
  if (from == kPageable) {  // the driver stages a pageable source before it returns
    write_later(s, dst, src, n);
    return kOk;
  }
  enqueue(s, [=] { memmove(dst, src, n); });
  if (to == kPageable) { count(kHostWaits); drain(s); }  // and blocks on a pageable target
  return kOk;
}

int launch() { ENTER; count(kKernels); thread_launches++; return kOk; }

int new_stream(void** out, unsigned flags) {
  ENTER;
  touch_context();
  S.streams.push_back(new Stream{true, flags});
  *out = S.streams.back();
  return kOk;
}

template <class T> void put(void* base, size_t offset, T value) {
  memcpy((char*)base + offset, &value, sizeof value);
}

// Fills a cudaDeviceProp, whose size and later offsets differ between CUDA 12 and 13.
int describe(void* p, size_t size, size_t processors_at, size_t processor_threads_at) {
  ENTER;
  memset(p, 0, size);
  strcpy((char*)p, "Simulated GPU");
  put<size_t>(p, 288, size_t(16) << 30);                 // totalGlobalMem
  put<size_t>(p, 296, 48 << 10);                         // sharedMemPerBlock
  put(p, 308, 32);                                       // warpSize
  for (int at : {320, 324, 328, 332}) put(p, at, 1024);  // threads a block, and by dimension
  for (int at : {336, 340, 344}) put(p, at, 65535);      // maxGridSize
  put(p, 360, 9);                                        // major
  put(p, processors_at, 132);
  put(p, processor_threads_at, 2048);
  return kOk;
}

}  // namespace

extern "C" {

// Controls, called from Python.
void sim_counts(int64_t* out) { memcpy(out, S.counts, sizeof S.counts); }
void sim_schedule(int s) { std::lock_guard g(S.lock); drain_all(); S.schedule = Schedule(s); }
void sim_pinned_limit(int64_t bytes) { S.pinned_limit = bytes; }
void sim_fail_next(const char* call, int code, int times) {
  std::lock_guard g(S.lock);
  S.failures[call] = {code, times};
}
int64_t sim_thread_waits() { return thread_waits; }
int64_t sim_thread_launches() { return thread_launches; }
int sim_launch() { return launch(); }
void sim_drain(void* s) { std::lock_guard g(S.lock); drain(resolve(s)); }
void sim_write_later(void* s, void* dst, const void* src, size_t n) {
  std::lock_guard g(S.lock);
  write_later(resolve(s), dst, src, n);
}

// Devices.
int cudaGetDeviceCount(int* n) { ENTER; *n = kDevices; return kOk; }
int cudaGetDevice(int* d) { ENTER; *d = current_device; return kOk; }
int cudaSetDevice(int d) {
  ENTER;
  if (d < 0 || d >= kDevices) return kInvalidDevice;
  current_device = d;
  touch_context();
  return kOk;
}
int cudaDriverGetVersion(int* v) { *v = 13000; return kOk; }
int cudaRuntimeGetVersion(int* v) { *v = 13000; return kOk; }
int cudaGetLastError() { return std::exchange(last_error, kOk); }
int cudaPeekAtLastError() { return last_error; }
int cudaGetDeviceProperties(void* p, int) { return describe(p, 1008, 384, 604); }     // CUDA 13
int cudaGetDeviceProperties_v2(void* p, int) { return describe(p, 1032, 388, 624); }  // CUDA 12
int cudaDeviceGetAttribute(int* v, int, int) { ENTER; *v = 0; return kOk; }
int cudaDeviceCanAccessPeer(int* can, int, int) { ENTER; *can = 0; return kOk; }
int cudaMemGetInfo(size_t* free, size_t* total) { ENTER; *free = *total = size_t(16) << 30; return kOk; }
int cudaDeviceSynchronize() { ENTER; count(kHostWaits); drain_all(); return kOk; }
int cuInit(unsigned) { ENTER; return kOk; }
int cuDevicePrimaryCtxGetState(int d, unsigned* flags, int* active) {
  *flags = 0;
  *active = S.counts[kContexts] >> d & 1;
  return kOk;
}
int cudaGetDriverEntryPointByVersion(const char* name, void** fn, unsigned, uint64_t, int* status) {
  bool known = !strcmp(name, "cuDevicePrimaryCtxGetState");
  *fn = known ? (void*)cuDevicePrimaryCtxGetState : nullptr;
  if (status) *status = !known;
  return kOk;
}

// Memory.
int cudaMalloc(void** p, size_t n) { ENTER; return allocate(p, n, kDevice); }
int cudaHostAlloc(void** p, size_t n, unsigned) { ENTER; return allocate(p, n, kPinned); }
int cudaFree(void* p) { ENTER; return release(p); }
int cudaFreeHost(void* p) { ENTER; return release(p); }
int cudaHostRegister(void* p, size_t n, unsigned) {
  ENTER;
  if (int error = arranged("cudaHostRegister")) return error;
  if (find(p).kind != kPageable) return last_error = kAlreadyRegistered;
  if (int error = track(p, n, kPinned)) return error;
  count(kRegistrations);
  return kOk;
}
int cudaHostUnregister(void* p) {
  ENTER;
  if (int error = arranged("cudaHostUnregister")) return error;
  return untrack(p) ? kOk : last_error = kNotRegistered;
}
int cudaPointerGetAttributes(void* out, const void* p) {
  ENTER;
  Block b = find(p);
  put<int>(out, 0, b.kind);
  put(out, 4, b.device);
  put(out, 8, b.kind == kPageable ? nullptr : p);
  put(out, 16, b.kind == kDevice ? nullptr : p);
  return kOk;
}
int cudaMemcpyAsync(void* dst, const void* src, size_t n, int, void* s) {
  ENTER;
  return copy(dst, src, n, resolve(s));
}
int cudaMemcpyPeerAsync(void* dst, int, const void* src, int, size_t n, void* s) {
  return cudaMemcpyAsync(dst, src, n, 0, s);
}
int cudaMemcpy(void* dst, const void* src, size_t n, int) {
  ENTER;
  copy(dst, src, n, resolve(nullptr));
  count(kHostWaits);
  drain(resolve(nullptr));
  return kOk;
}
int cudaMemsetAsync(void* p, int value, size_t n, void* s) {
  ENTER;
  enqueue(resolve(s), [=] { memset(p, value, n); });
  return kOk;
}

// Streams.
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { ENTER; *least = 0; *most = -3; return kOk; }
int cudaStreamCreate(void** s) { return new_stream(s, 0); }
int cudaStreamCreateWithFlags(void** s, unsigned flags) { return new_stream(s, flags); }
int cudaStreamCreateWithPriority(void** s, unsigned flags, int) { return new_stream(s, flags); }
int cudaStreamGetFlags(void* s, unsigned* flags) { ENTER; *flags = resolve(s)->flags; return kOk; }
int cudaStreamDestroy(void* s) { ENTER; drain(resolve(s)); return kOk; }
int cudaStreamGetPriority(void*, int* p) { *p = 0; return kOk; }
int cudaStreamSynchronize(void* s) { ENTER; count(kHostWaits); drain(resolve(s)); return kOk; }
int cudaStreamQuery(void* handle) {
  ENTER;
  Stream* s = resolve(handle);
  if (s->done == s->queued) return kOk;
  run_until(s, s->done + 1);
  return kNotReady;
}
int cudaStreamIsCapturing(void*, int* status) { *status = 0; return kOk; }
int cudaStreamGetCaptureInfo(void*, int* status, ...) { *status = 0; return kOk; }
int cudaStreamGetCaptureInfo_v2(void*, int* status, ...) { *status = 0; return kOk; }
int cudaThreadExchangeStreamCaptureMode(int*) { return kOk; }
int cudaStreamWaitEvent(void* s, Event* e, unsigned) {
  ENTER;
  if (Event at = *e; at.stream) enqueue(resolve(s), [at] { run_until(at.stream, at.position); });
  return kOk;
}

// Events.
int cudaEventCreateWithFlags(Event** e, unsigned) { ENTER; *e = new Event; return kOk; }
int cudaEventCreate(Event** e) { return cudaEventCreateWithFlags(e, 0); }
int cudaEventDestroy(Event* e) { ENTER; delete e; return kOk; }
int cudaEventRecord(Event* e, void* s) { ENTER; *e = {resolve(s), resolve(s)->queued}; return kOk; }
int cudaEventRecordWithFlags(Event* e, void* s, unsigned) { return cudaEventRecord(e, s); }
int cudaEventSynchronize(Event* e) {
  ENTER;
  count(kHostWaits);
  if (e->stream) run_until(e->stream, e->position);
  return kOk;
}
int cudaEventQuery(Event* e) {
  ENTER;
  if (!e->stream || e->stream->done >= e->position) return kOk;
  if (++e->polls < kPollsBeforeDone) return kNotReady;
  run_until(e->stream, e->position);
  return kOk;
}
// There is no device clock. DDP asks all the same, for its logs.
int cudaEventElapsedTime(float* ms, Event*, Event*) { *ms = 0; return kOk; }

// Kernels.
int __cudaGetKernel(void** kernel, const void* fn) { *kernel = (void*)fn; return kOk; }
int __cudaLaunchKernel() { return launch(); }
int cudaLaunchKernel() { return launch(); }
int cudaLaunchKernelExC() { return launch(); }
unsigned __cudaPushCallConfiguration() { return kOk; }
int __cudaPopCallConfiguration() { return kOk; }

}  // extern "C"
