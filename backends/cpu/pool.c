// A thread pool that runs launches, on the caller's thread and on a few workers.
//
// Worker w has a mailbox, in which it is offered the groups w + 1, w + 1 + threads... of a launch. So a core gets the
// same part of the weights every time. Nothing waits for a worker that has not begun: the caller takes the offer back.
//
// The host defines CORES, and from thresholds/cpu.py SPIN_NANOSECONDS, LATE_NANOSECONDS and BACKOFF.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#define SPINS_PER_YIELD 512
#define LONGEST_SLICE 10000000  // in nanoseconds, that a scheduler gives a thread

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
    pthread_cond_t wakeup;
} Mailbox;

static Mailbox mailboxes[CORES];
static int workers;                            // that have been started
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

// Whether the mailbox came to `state` within some microseconds. If not, another thread may have this core for a while.
static int spin_until(Mailbox *mailbox, int state)
{
    for (int spins = 0; spins < SPINS_PER_YIELD; ++spins) {
        if (atomic_load_explicit(&mailbox->state, memory_order_acquire) == state) return 1;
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

static int take_offer(Mailbox *mailbox, int new_state)
{
    int expected = OFFERED;
    return atomic_compare_exchange_strong(&mailbox->state, &expected, new_state);
}

static void wait_for_offer(Mailbox *mailbox)
{
    for (const int64_t start = nanoseconds(); nanoseconds() - start < SPIN_NANOSECONDS;) {
        if (spin_until(mailbox, OFFERED)) return;
    }
    pthread_mutex_lock(&mailbox->lock);
    atomic_store(&mailbox->asleep, 1);
    // Once woken it stays up, even if that offer is gone by then: more are likely to follow.
    while (atomic_load(&mailbox->asleep) && atomic_load(&mailbox->state) != OFFERED) {
        pthread_cond_wait(&mailbox->wakeup, &mailbox->lock);
    }
    atomic_store(&mailbox->asleep, 0);
    pthread_mutex_unlock(&mailbox->lock);
}

#ifdef __linux__
static cpu_set_t worker_cores;  // if it is empty, workers inherit those of the thread that starts them

// For a process in which OpenMP may have pinned that thread to one core.
void set_worker_cores(const int *cores, int count)
{
    for (int i = 0; i < count; ++i) CPU_SET(cores[i], &worker_cores);
}
#endif

static void *work(void *own_mailbox)
{
    Mailbox *const mailbox = own_mailbox;
    set_float_mode(KERNEL_MODE);
#ifdef __linux__
    if (CPU_COUNT(&worker_cores)) sched_setaffinity(0, sizeof worker_cores, &worker_cores);
#endif
    for (;;) {
        wait_for_offer(mailbox);
        if (take_offer(mailbox, TAKEN)) {
            run_share(mailbox->launch, mailbox - mailboxes + 1, mailbox->threads);
            atomic_store_explicit(&mailbox->state, IDLE, memory_order_release);
        }
    }
    return 0;
}

static int start_worker(Mailbox *mailbox)
{
    atomic_store(&mailbox->state, IDLE);
    atomic_store(&mailbox->asleep, 0);
    pthread_mutex_init(&mailbox->lock, 0);
    pthread_cond_init(&mailbox->wakeup, 0);

    pthread_t thread;
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int started = pthread_create(&thread, 0, work, mailbox) == 0;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    return started;
}

static void offer(Mailbox *mailbox, const Launch *launch, int threads)
{
    mailbox->launch = launch;
    mailbox->threads = threads;
    atomic_store(&mailbox->state, OFFERED);
    if (atomic_load(&mailbox->asleep)) {
        pthread_mutex_lock(&mailbox->lock);
        atomic_store(&mailbox->asleep, 0);
        pthread_mutex_unlock(&mailbox->lock);
        pthread_cond_signal(&mailbox->wakeup);
    }
}

static void run_together(const Launch *launch, int max_threads)
{
    const int wanted = launch->groups < max_threads ? launch->groups : max_threads;
    while (workers + 1 < wanted && start_worker(&mailboxes[workers])) ++workers;
    const int threads = wanted < workers + 1 ? wanted : workers + 1;

    for (int w = 0; w < threads - 1; ++w) offer(&mailboxes[w], launch, threads);
    run_share(launch, 0, threads);
    for (int w = 0; w < threads - 1; ++w) {
        if (take_offer(&mailboxes[w], IDLE)) run_share(launch, w + 1, threads);
    }
    for (int w = 0; w < threads - 1; ++w) {
        while (!spin_until(&mailboxes[w], IDLE)) {}
    }
}

// Another library's threads, which look for work long after its last operation. Workers would compete with them for the
// cores, so they do the work instead. The functions are those of its OpenMP runtime.
// Where they are null, workers do the work after all, and are as many as its threads.
typedef struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*thread_count)(void);
    int threads;
} Team;

static _Thread_local const Team *team;
static _Thread_local int64_t crowded_until;  // workers do the work till then

// For this thread's launches, until it is called again. Null brings the workers back.
void use_team(const Team *other) { team = other; }

typedef struct {
    const Team *team;
    const Launch *launch;
    _Atomic int64_t longest;  // of the shares, in nanoseconds
} TeamJob;

static void run_team_job(void *data)
{
    TeamJob *const job = data;
    const uint64_t mode = float_mode();
    const int64_t start = nanoseconds();
    set_float_mode(KERNEL_MODE);
    run_share(job->launch, job->team->thread_number(), job->team->thread_count());
    set_float_mode(mode);
    const int64_t taken = nanoseconds() - start;
    int64_t longest = atomic_load(&job->longest);
    while (taken > longest && !atomic_compare_exchange_weak(&job->longest, &longest, taken)) {}
}

// OpenMP waits for every thread, even for one that has no core. So where other programs crowd the cores it loses a time
// slice at each launch. The workers then take over, for BACKOFF times as long as was lost.
static void run_on_team(const Launch *launch)
{
    TeamJob job = {team, launch, 0};
    const int64_t start = nanoseconds();
    // All of them, even for fewer groups: a runtime ends the threads that a smaller team leaves out.
    team->parallel(run_team_job, &job, team->threads, 0);
    const int64_t end = nanoseconds(), lost = end - start - job.longest;
    if (lost > LATE_NANOSECONDS) crowded_until = end + (lost < LONGEST_SLICE ? lost : LONGEST_SLICE) * BACKOFF;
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

// `run`, for launches in which each word that is flagged is not an argument, but its index among `addresses`.
void run_relocated(const int64_t *words, int count, const char *flags, const int64_t *addresses)
{
    for (; count > 0; --count) {
        const int size = sizeof(Launch) / sizeof *words + ((const Launch *)words)->argument_count;
        int64_t launch[size];
        for (int i = 0; i < size; ++i) launch[i] = flags[i] ? addresses[words[i]] : words[i];
        run((const Launch *)launch, 1);
        words += size;
        flags += size;
    }
}

// A forked child has only the thread that forked. It starts workers of its own when it needs them.
static void forget_workers(void)
{
    workers = 0;
    atomic_flag_clear(&in_use);
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(0, 0, forget_workers); }
