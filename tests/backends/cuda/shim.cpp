// Runs a grid on one core. Each thread is a coroutine that yields at a barrier.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <vector>

struct Index { unsigned x; };
Index threadIdx, blockIdx, gridDim;

constexpr int GUARD = 4096, WATCHED = 32;
alignas(32) char launch_memory[(256 << 10) + GUARD];  // the running block's dynamic shared memory
struct Meter {
    size_t starts[WATCHED], sizes[WATCHED], loaded[WATCHED], stored[WATCHED], block_barriers, grid_barriers;
} meter;

namespace {

enum State { FRESH, AT_BARRIER, WITH_WARP, POLLING, DONE };
enum Result { FINE, DIVERGED, DEADLOCK, OVERRUN };
constexpr int STACK = 1 << 15, PATIENCE = 1000, WARP = 32;
constexpr char UNWRITTEN = -1;  // four of them are a NaN

struct Thread {
    jmp_buf resume_at;  // unlike a change of context, a jump makes no system call
    State state = FRESH;
    bool started = false;
    char stack[STACK];
};

struct Block {
    int number, next;  // the position in the order of threads from which it goes on
    Thread **threads;
    std::vector<char> memory;
    bool done;
};

std::vector<Thread *> pool;
jmp_buf scheduler;
Thread *running;
void (*body)(void **);
void **body_arguments;
bool diverged, has_warps;

void yield(State state)
{
    if (!running) {
        diverged = true;
        return;
    }
    running->state = state;
    if (!_setjmp(running->resume_at)) _longjmp(scheduler, 1);
}

void serve()
{
    for (;;) {
        body(body_arguments);
        yield(DONE);
    }
}

void resume(Thread *thread)
{
    running = thread;
    if (!_setjmp(scheduler)) {
        if (thread->started) _longjmp(thread->resume_at, 1);
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {thread->stack, 0, STACK};
        makecontext(&context, serve, 0);
        thread->started = true;
        setcontext(&context);
    }
    running = nullptr;
}

// Runs until the block ends, or one of its threads polls. Says whether it passed a barrier.
bool advance(Block &block, int threads, bool backward)
{
    blockIdx.x = block.number;
    for (bool moved = false;; moved = true, block.next = 0) {
        for (; block.next < threads; ++block.next) {
            Thread *const thread = block.threads[block.next], *const first = block.threads[0];
            threadIdx.x = backward ? threads - 1 - block.next : block.next;
            if (thread != first && thread->state == FRESH && first->state == DONE && !has_warps) {  // no barriers
                body(body_arguments);
                continue;
            }
            resume(thread);
            if (thread->state == POLLING) return moved;
            diverged |= thread->state != block.threads[block.next / WARP * WARP]->state;
            if (thread->state != WITH_WARP) diverged |= thread->state != first->state;
            else if (block.next % WARP == WARP - 1 && !diverged) block.next -= WARP;  // the warp goes on together
        }
        if (diverged || block.threads[0]->state == DONE) return block.done = true;
        ++meter.block_barriers;
    }
}

void count(size_t *bytes, size_t address, size_t size)
{
    for (int i = 0; i < WATCHED && meter.sizes[i]; ++i) {
        if (address - meter.starts[i] < meter.sizes[i]) bytes[i] += size;
    }
}

}  // namespace

void __syncthreads() { yield(AT_BARRIER); }
void __syncwarp() { has_warps = true, yield(WITH_WARP); }

// To add nothing is to poll. A block runs on until it does, and so gets as far ahead as its barriers let it.
unsigned atomicAdd(unsigned *counter, unsigned value)
{
    if (value) ++meter.grid_barriers;
    else yield(POLLING);
    return (*counter += value) - value;
}

// What g++ calls at each access of a metered kernel.
extern "C" {
#define HOOKS(size) \
    void __asan_load##size##_noabort(size_t address) { count(meter.loaded, address, size); } \
    void __asan_store##size##_noabort(size_t address) { count(meter.stored, address, size); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(size_t address, size_t size) { count(meter.loaded, address, size); }
void __asan_storeN_noabort(size_t address, size_t size) { count(meter.stored, address, size); }
}

int run_grid(void (*thread)(void **), void **arguments, int count, int threads, int shared,
             bool backward, bool cooperative)
{
    body = thread, body_arguments = arguments, gridDim.x = count, diverged = has_warps = false;
    const int resident = cooperative ? count : 1;
    while ((int)pool.size() < resident * threads) pool.push_back(new Thread);
    std::memset(launch_memory + shared, UNWRITTEN, GUARD);
    for (int first = 0; first < count; first += resident) {
        std::vector<Block> blocks;
        for (int i = 0; i < resident; ++i) {
            const int number = backward ? count - 1 - first - i : first + i;
            blocks.push_back({number, 0, &pool[i * threads], std::vector<char>(shared, UNWRITTEN), false});
        }
        for (int i = 0; i < resident * threads; ++i) {
            pool[i]->started &= pool[i]->state == DONE || pool[i]->state == FRESH;  // a failed launch left it halfway
            pool[i]->state = FRESH;
        }
        for (int left = resident, idle = 0; left; ++idle) {
            if (idle > PATIENCE) return DEADLOCK;
            for (Block &block : blocks) {
                if (block.done) continue;
                std::copy_n(block.memory.data(), shared, launch_memory);
                if (advance(block, threads, backward)) idle = 0;
                std::copy_n(launch_memory, shared, block.memory.data());
                left -= block.done;
            }
            if (diverged) return DIVERGED;
        }
    }
    return std::count(launch_memory + shared, launch_memory + shared + GUARD, UNWRITTEN) == GUARD ? FINE : OVERRUN;
}
