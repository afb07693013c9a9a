// Runs launches, on the caller's thread and on a few helpers.
//
// Helper h has a seat, at which it is offered the groups h + 1, h + 1 + threads... of a launch. So a core meets the
// same part of the weights every time. Nothing waits for a helper that has not begun: the caller takes the offer back.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define SPINS_TO_A_YIELD 512
#define AWAKE_NANOSECONDS 500000  // for which a helper looks for more work: longer than Python takes between launches
#define LATE_NANOSECONDS 1000000  // longer than a sleeping thread takes to wake
#define LONGEST_SLICE 10000000
#define REST_TO_A_LOSS 50

typedef struct {
    void (*function)(const int64_t *arguments, int group, int groups);
    int64_t argument_count;
    int64_t groups;
    int64_t arguments[];  // the next launch follows them
} Launch;

enum { IDLE, OFFERED, TAKEN };

typedef struct {
    _Alignas(128) atomic_int state;
    atomic_int asleep;
    const Launch *launch;
    int threads;  // that share it
    pthread_mutex_t lock;
    pthread_cond_t alarm;
} Seat;

static Seat seats[CORES];
static int helpers;                            // that have been started
static atomic_flag in_use = ATOMIC_FLAG_INIT;  // by one caller; any other works alone meanwhile

// Kernels round to nearest, trap nothing and flush subnormal numbers to zero. Vanishing gradients are full of those,
// on which many processors are a hundred times slower.
#if defined(__x86_64__)
#define KERNEL_MODE 0x9FC0
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
static void relax(void) { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
#define KERNEL_MODE (1 << 24)
static uint64_t float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static void relax(void) { __asm__ volatile("isb"); }
#else
#error "The cpu backend is written for x86-64 and 64-bit ARM."
#endif

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

// Whether the seat came to `state` within some microseconds. If not, another thread may have this core for a while.
static int spin_until(Seat *seat, int state)
{
    for (int spins = 0; spins < SPINS_TO_A_YIELD; ++spins) {
        if (atomic_load_explicit(&seat->state, memory_order_acquire) == state) return 1;
        relax();
    }
    sched_yield();
    return 0;
}

static void run_share(const Launch *launch, int thread, int threads)
{
    for (int group = thread; group < launch->groups; group += threads) {
        launch->function(launch->arguments, group, launch->groups);
    }
}

static int take_offer(Seat *seat, int new_state)
{
    int expected = OFFERED;
    return atomic_compare_exchange_strong(&seat->state, &expected, new_state);
}

static void wait_for_offer(Seat *seat)
{
    for (const int64_t start = nanoseconds(); nanoseconds() - start < AWAKE_NANOSECONDS;) {
        if (spin_until(seat, OFFERED)) return;
    }
    pthread_mutex_lock(&seat->lock);
    atomic_store(&seat->asleep, 1);
    // Once woken it stays up, even if that offer is gone by then: more are likely to follow.
    while (atomic_load(&seat->asleep) && atomic_load(&seat->state) != OFFERED) {
        pthread_cond_wait(&seat->alarm, &seat->lock);
    }
    atomic_store(&seat->asleep, 0);
    pthread_mutex_unlock(&seat->lock);
}

#ifdef __linux__
static cpu_set_t helper_cores;  // if it is empty, helpers inherit those of the thread that starts them

// For a process in which OpenMP may have pinned that thread to one core.
void place_helpers(const int *cores, int count)
{
    for (int i = 0; i < count; ++i) CPU_SET(cores[i], &helper_cores);
}
#endif

static void *help(void *own_seat)
{
    Seat *const seat = own_seat;
    set_float_mode(KERNEL_MODE);
#ifdef __linux__
    if (CPU_COUNT(&helper_cores)) sched_setaffinity(0, sizeof helper_cores, &helper_cores);
#endif
    for (;;) {
        wait_for_offer(seat);
        if (take_offer(seat, TAKEN)) {
            run_share(seat->launch, seat - seats + 1, seat->threads);
            atomic_store_explicit(&seat->state, IDLE, memory_order_release);
        }
    }
    return 0;
}

static int start_helper(Seat *seat)
{
    atomic_store(&seat->state, IDLE);
    atomic_store(&seat->asleep, 0);
    pthread_mutex_init(&seat->lock, 0);
    pthread_cond_init(&seat->alarm, 0);

    pthread_t thread;
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int started = pthread_create(&thread, 0, help, seat) == 0;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    return started;
}

static void offer(Seat *seat, const Launch *launch, int threads)
{
    seat->launch = launch;
    seat->threads = threads;
    atomic_store(&seat->state, OFFERED);
    if (atomic_load(&seat->asleep)) {
        pthread_mutex_lock(&seat->lock);
        atomic_store(&seat->asleep, 0);
        pthread_mutex_unlock(&seat->lock);
        pthread_cond_signal(&seat->alarm);
    }
}

static void run_together(const Launch *launch, int most)
{
    const int wanted = launch->groups < most ? launch->groups : most;
    while (helpers + 1 < wanted && start_helper(&seats[helpers])) ++helpers;
    const int threads = wanted < helpers + 1 ? wanted : helpers + 1;

    for (int h = 0; h < threads - 1; ++h) offer(&seats[h], launch, threads);
    run_share(launch, 0, threads);
    for (int h = 0; h < threads - 1; ++h) {
        if (take_offer(&seats[h], IDLE)) run_share(launch, h + 1, threads);
    }
    for (int h = 0; h < threads - 1; ++h) {
        while (!spin_until(&seats[h], IDLE)) {}
    }
}

// Another library's threads, which look for work long after its last operation. Helpers would compete with them for the
// cores, so they do the work instead. The functions are those of its OpenMP runtime.
// Where they are null, helpers do the work after all, and are as many as its threads.
typedef struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*thread_count)(void);
    int threads;
} Team;

static _Thread_local const Team *team;
static _Thread_local int64_t crowded_until;  // helpers do the work till then

// For this thread's launches, until it is called again. Null brings the helpers back.
void use_team(const Team *other) { team = other; }

typedef struct {
    const Team *team;
    const Launch *launch;
    _Atomic int64_t longest;  // of the shares, in nanoseconds
} Errand;

static void run_errand(void *data)
{
    Errand *const errand = data;
    const uint64_t mode = float_mode();
    const int64_t start = nanoseconds();
    set_float_mode(KERNEL_MODE);
    run_share(errand->launch, errand->team->thread_number(), errand->team->thread_count());
    set_float_mode(mode);
    const int64_t taken = nanoseconds() - start;
    int64_t longest = atomic_load(&errand->longest);
    while (taken > longest && !atomic_compare_exchange_weak(&errand->longest, &longest, taken)) {}
}

// A team waits for every member, even for one that has no core. So where other programs crowd the cores it loses a time
// slice at each launch. It is then left alone for long enough that such losses come to little.
static void run_on_team(const Launch *launch)
{
    Errand errand = {team, launch, 0};
    const int64_t start = nanoseconds();
    // All of them, even for fewer groups: a runtime ends the threads that a smaller team leaves out.
    team->parallel(run_errand, &errand, team->threads, 0);
    const int64_t end = nanoseconds(), lost = end - start - errand.longest;
    if (lost > LATE_NANOSECONDS) crowded_until = end + (lost < LONGEST_SLICE ? lost : LONGEST_SLICE) * REST_TO_A_LOSS;
}

// Runs `count` launches that lie one after another, each to its end before the next.
void run(const Launch *launch, int count)
{
    const uint64_t mode = float_mode();
    set_float_mode(KERNEL_MODE);
    for (; count > 0; --count) {
        if (launch->groups > 1 && team && team->parallel && nanoseconds() > crowded_until) {
            set_float_mode(mode);  // the runtime may start its threads now, and they keep the mode that they inherit
            run_on_team(launch);
            set_float_mode(KERNEL_MODE);
        } else if (launch->groups > 1 && !atomic_flag_test_and_set_explicit(&in_use, memory_order_acquire)) {
            run_together(launch, team && team->threads < CORES ? team->threads : CORES);
            atomic_flag_clear_explicit(&in_use, memory_order_release);
        } else {
            run_share(launch, 0, 1);
        }
        launch = (const Launch *)(launch->arguments + launch->argument_count);
    }
    set_float_mode(mode);
}

// A launch that copies: to, from, and how many bytes.
void copy_bytes(const int64_t *arguments, int group, int groups)
{
    memcpy((void *)arguments[0], (const void *)arguments[1], arguments[2]);
}

// A forked child has only the thread that forked. It starts helpers of its own when it needs them.
static void forget_helpers(void)
{
    helpers = 0;
    atomic_flag_clear(&in_use);
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(0, 0, forget_helpers); }
