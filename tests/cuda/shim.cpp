// Runs a grid on one core. Each thread is a coroutine that gives way at a barrier.

#include <ucontext.h>
#include <vector>

struct Index { unsigned x; };
Index threadIdx, blockIdx, gridDim;

namespace {

enum State { FRESH, AT_BARRIER, POLLING, DONE };
enum Result { FINE, DIVERGED, DEADLOCK };
constexpr int STACK = 1 << 15, PATIENCE = 1000;

struct Thread {
    ucontext_t context;
    State state;
    char stack[STACK];
};

struct Block {
    int number, next;  // the place in the order of threads from which it goes on
    Thread **threads;
    bool done;
};

std::vector<Thread *> pool;
ucontext_t scheduler;
Thread *running;
void (*body)(void **);
void **body_arguments;
bool diverged;

void give_way(State state)
{
    if (!running) {
        diverged = true;
        return;
    }
    running->state = state;
    swapcontext(&running->context, &scheduler);
}

void start()
{
    body(body_arguments);
    running->state = DONE;
}

void resume(Thread *thread)
{
    if (thread->state == FRESH) {
        getcontext(&thread->context);
        thread->context.uc_stack = {thread->stack, 0, STACK};
        thread->context.uc_link = &scheduler;
        makecontext(&thread->context, start, 0);
    }
    running = thread;
    swapcontext(&scheduler, &thread->context);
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
            if (thread != first && thread->state == FRESH && first->state == DONE) {  // a kernel without barriers
                body(body_arguments);
                continue;
            }
            resume(thread);
            if (thread->state == POLLING) return moved;
            diverged |= thread->state != first->state;
        }
        if (diverged || block.threads[0]->state == DONE) return block.done = true;
    }
}

}  // namespace

void __syncthreads() { give_way(AT_BARRIER); }
void let_other_blocks_run() { give_way(POLLING); }

int run_grid(void (*thread)(void **), void **arguments, int count, int threads, bool backward, bool together)
{
    body = thread, body_arguments = arguments, gridDim.x = count, diverged = false;
    const int resident = together ? count : 1;
    while ((int)pool.size() < resident * threads) pool.push_back(new Thread);
    for (int first = 0; first < count; first += resident) {
        std::vector<Block> blocks;
        for (int i = 0; i < resident; ++i) {
            blocks.push_back({backward ? count - 1 - first - i : first + i, 0, &pool[i * threads], false});
        }
        for (int i = 0; i < resident * threads; ++i) pool[i]->state = FRESH;
        for (int left = resident, idle = 0; left; ++idle) {
            if (idle > PATIENCE) return DEADLOCK;
            for (Block &block : blocks) {
                if (block.done) continue;
                if (advance(block, threads, backward)) idle = 0;
                left -= block.done;
            }
            if (diverged) return DIVERGED;
        }
    }
    return FINE;
}
