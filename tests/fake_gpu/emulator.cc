#include "sluice/tests/fake_gpu/emulator.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "sluice/tests/fake_gpu/control.h"

// AddressSanitizer has to be told of each change of stack. These are null in a program without it.
// NOLINTBEGIN(clang-diagnostic-reserved-identifier)
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void** own, const void* stack, size_t bytes);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void* own, const void** last_stack, size_t* last_bytes);
// NOLINTEND(clang-diagnostic-reserved-identifier)

namespace sluice::fake_gpu {
namespace {

constexpr unsigned kWarp = 32;
constexpr size_t kStackBytes = 32 << 10;

enum class Stop : uint8_t { kBarrier, kShuffle, kDone };

struct Fiber {
  std::unique_ptr<char[]> stack;
  void* saved = nullptr;
  Stop stop = Stop::kDone;
  // What it gave to its last two shuffles. A lane may be one shuffle ahead of another.
  std::array<float, 2> offered = {};
  unsigned shuffles = 0;
};

// One kernel runs at a time.
struct Machine {
  std::mutex mutex;
  std::map<std::string, EmulatedKernel> kernels;
  std::vector<Fiber> fibers;
  const EmulatedKernel* kernel = nullptr;
  const void* args = nullptr;
  void* scheduler = nullptr;
  const void* scheduler_stack = nullptr;
  size_t scheduler_stack_bytes = 0;
};

Machine& machine() {
  static auto* const kMachine = new Machine;
  return *kMachine;
}

// Saves the callee-saved registers on this stack and its top in `from`, and goes on from the stack `to`. swapcontext()
// would add a system call to each of millions of switches.
[[gnu::naked, gnu::noinline]] void SwitchStacks(void** /*from*/, void* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

// Through a pointer, so that the compiler assumes nothing about what it changes.
void (*volatile const kSwitchStacks)(void**, void*) = SwitchStacks;

// `ends` says that the present stack will not be returned to.
void Switch(void** from, void* to, const void* stack, size_t stack_bytes, bool ends) {
  void* own = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr)
    __sanitizer_start_switch_fiber(ends ? nullptr : &own, stack, stack_bytes);
  kSwitchStacks(from, to);
  if (__sanitizer_finish_switch_fiber != nullptr) __sanitizer_finish_switch_fiber(own, nullptr, nullptr);
}

void Yield(Stop stop) {
  Machine& state = machine();
  Fiber& fiber = state.fibers[running_thread.thread.x];
  fiber.stop = stop;
  Switch(&fiber.saved, state.scheduler, state.scheduler_stack, state.scheduler_stack_bytes, stop == Stop::kDone);
}

void RunFiber() {
  Machine& state = machine();
  if (__sanitizer_finish_switch_fiber != nullptr)
    __sanitizer_finish_switch_fiber(nullptr, &state.scheduler_stack, &state.scheduler_stack_bytes);
  state.kernel->run(state.args);
  Yield(Stop::kDone);
}

void Reset(Fiber& fiber) {
  if (fiber.stack == nullptr) fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  // As SwitchStacks() leaves a stack: six registers under the address to go on from, and then an aligned frame.
  void** const top = reinterpret_cast<void**>(fiber.stack.get() + kStackBytes);
  std::fill(top - 8, top, nullptr);
  top[-2] = reinterpret_cast<void*>(RunFiber);
  fiber.saved = static_cast<void*>(top - 8);
  fiber.stop = Stop::kBarrier;
  fiber.shuffles = 0;
}

// The index that comes `turn`th of `count`.
unsigned InOrder(unsigned turn, unsigned count) { return controls().reverse_threads ? count - 1 - turn : turn; }

// Until each of its lanes is at a barrier or done.
void RunWarp(unsigned first) {
  Machine& state = machine();
  for (unsigned shuffling = kWarp; shuffling > 0;) {
    shuffling = 0;
    for (unsigned turn = 0; turn < kWarp; ++turn) {
      running_thread.thread.x = first + InOrder(turn, kWarp);
      const Fiber& fiber = state.fibers[running_thread.thread.x];
      if (fiber.stop != Stop::kDone)
        Switch(&state.scheduler, fiber.saved, fiber.stack.get(), kStackBytes, /*ends=*/false);
      shuffling += fiber.stop == Stop::kShuffle ? 1 : 0;
    }
    if (shuffling % kWarp != 0) Violation("only some lanes of a warp take part in a shuffle");
  }
}

void RunBlock(unsigned threads) {
  const std::span fibers = std::span(machine().fibers).first(threads);
  std::ranges::for_each(fibers, Reset);
  for (int64_t waiting = threads; waiting > 0;) {
    for (unsigned turn = 0; turn < threads / kWarp; ++turn) RunWarp(InOrder(turn, threads / kWarp) * kWarp);
    waiting = std::ranges::count(fibers, Stop::kBarrier, &Fiber::stop);
    if (waiting % threads != 0) Violation("only some threads of a block reach a barrier");
  }
}

}  // namespace

ThreadState running_thread;

bool RegisterKernel(const std::string& name, const EmulatedKernel& kernel) {
  return machine().kernels.emplace(name, kernel).second;
}

const EmulatedKernel* FindKernel(const std::string& name) {
  return machine().kernels.contains(name) ? &machine().kernels[name] : nullptr;
}

void Emulate(const EmulatedKernel& kernel, const void* args, Index grid, unsigned threads, size_t shared_bytes) {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  state.kernel = &kernel;
  state.args = args;
  state.fibers.resize(std::max<size_t>(state.fibers.size(), threads));
  std::vector<unsigned char> shared(shared_bytes);
  for (unsigned turn = 0; turn < grid.x * grid.y; ++turn) {
    const unsigned block = InOrder(turn, grid.x * grid.y);
    std::ranges::fill(shared, 0xff);
    running_thread = {{}, {block % grid.x, block / grid.x}, {threads, 1}, grid, shared.data()};
    RunBlock(threads);
  }
}

void Barrier(const char* place) {
  Controls& planted = controls();
  if (running_thread.thread.x == 0) planted.barriers.insert(place);
  if (planted.skipped_barrier != place) Yield(Stop::kBarrier);
}

float ShuffleXor(float value, int bits) {
  std::vector<Fiber>& fibers = machine().fibers;
  const unsigned thread = running_thread.thread.x;
  const unsigned slot = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[slot] = value;
  Yield(Stop::kShuffle);
  return fibers[thread ^ bits].offered[slot];
}

}  // namespace sluice::fake_gpu
