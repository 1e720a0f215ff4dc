#define _GNU_SOURCE

#include "pool.h"
#include "waiting.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __linux__
#    include <sys/resource.h>
#    include <sys/syscall.h>
#    include <unistd.h>
#endif

#define MOST_THREADS 64
#define LINGER_NS    50000   // a helper stays awake this long, for the next call of a loop
#define PATIENCE_NS  150000  // a helper that takes longer over its last part has lost its core
#define CLOSED       (1 << 30)

struct member {
    _Alignas(64) atomic_int next;  // of its own range of parts, so that a repeated job finds its data in the same cache
    atomic_bool    is_working;
    pthread_t      thread;
    pthread_cond_t wake;
    int            avoided_core;
};

static struct {
    atomic_bool     is_taken;
    pthread_mutex_t sleep_lock;
    atomic_uint     jobs;
    atomic_int      inside;  // helpers that may touch the job, plus CLOSED once no more may join
    ggml_nd_task    task;
    void          * job;
    int             parts, threads, started;
    struct member   members[MOST_THREADS];  // the first is the caller
} pool = { .sleep_lock = PTHREAD_MUTEX_INITIALIZER, .inside = CLOSED, .started = 1 };

#ifdef __linux__

// Since Linux 6.12 a waking thread with a short time slice goes first, ahead of such as OpenMP's idle spinners.
static void ask_for_short_slices(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t  nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attributes = { .size = sizeof(attributes), .nice = getpriority(PRIO_PROCESS, 0), .runtime_ns = 500000 };
    if (sched_getscheduler(0) == SCHED_OTHER) {
        syscall(SYS_sched_setattr, 0, &attributes, 0);
    }
}

// The scheduler likes to wake a thread on the waker's core, where it is no help.
static void keep_away(struct member * helper) {
    const int core = sched_getcpu();
    cpu_set_t cores;
    if (core >= 0 && core != helper->avoided_core && sched_getaffinity(0, sizeof(cores), &cores) == 0) {
        if (CPU_COUNT(&cores) > 1) {
            CPU_CLR(core, &cores);
        }
        pthread_setaffinity_np(helper->thread, sizeof(cores), &cores);
        helper->avoided_core = core;
    }
}

static void lend_core(struct member * helper) {
    const int core = sched_getcpu();
    cpu_set_t cores;
    CPU_ZERO(&cores);
    if (core >= 0) {
        CPU_SET(core, &cores);
        pthread_setaffinity_np(helper->thread, sizeof(cores), &cores);
        helper->avoided_core = -1;
    }
}

#else

static void ask_for_short_slices(void) {}
static void keep_away(struct member * helper) { (void) helper; }
static void lend_core(struct member * helper) { (void) helper; }

#endif

static int first_part(int member) {
    return (int) ((int64_t) pool.parts*member/pool.threads);
}

static void work(int self) {
    for (int k = 0; k < pool.threads; k++) {
        const int owner = (self + k) % pool.threads, end = first_part(owner + 1);
        for (int part; (part = atomic_fetch_add(&pool.members[owner].next, 1)) < end; ) {
            pool.task(pool.job, part, pool.parts);
        }
    }
}

static bool join_job(void) {
    int inside = atomic_load(&pool.inside);
    while (inside < CLOSED && !atomic_compare_exchange_weak(&pool.inside, &inside, inside + 1)) {
    }
    return inside < CLOSED;
}

static void * help(void * argument) {
    struct member * self = argument;
    const int index = (int) (self - pool.members);
    ask_for_short_slices();
    for (;;) {
        const unsigned seen = atomic_load(&pool.jobs);
        bool is_wanted = true;
        atomic_store(&self->is_working, true);
        if (join_job()) {
            if ((is_wanted = index < pool.threads)) {
                work(index);
            }
            atomic_fetch_sub(&pool.inside, 1);
        }
        atomic_store(&self->is_working, false);

        const int64_t bedtime = ggml_nd_now_ns() + LINGER_NS;
        while (is_wanted && atomic_load(&pool.jobs) == seen && ggml_nd_now_ns() < bedtime) {
        }
        if (atomic_load(&pool.jobs) == seen) {
            pthread_mutex_lock(&pool.sleep_lock);
            while (atomic_load(&pool.jobs) == seen) {
                pthread_cond_wait(&self->wake, &pool.sleep_lock);
            }
            pthread_mutex_unlock(&pool.sleep_lock);
        }
    }
    return NULL;
}

// A child process has none of its parent's threads.
static void forget_helpers(void) {
    pthread_mutex_init(&pool.sleep_lock, NULL);
    pool.started = 1;
    atomic_store(&pool.inside, CLOSED);
    atomic_store(&pool.is_taken, false);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

static void start_helpers(int threads) {
    sigset_t all, before;  // signals are for the program's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; pool.started < threads; pool.started++) {
        struct member * helper = &pool.members[pool.started];
        helper->avoided_core = -1;
        pthread_cond_init(&helper->wake, NULL);
        if (pthread_create(&helper->thread, NULL, help, helper) != 0) {
            break;
        }
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void wake_helpers(void) {
    for (int k = 1; k < pool.threads; k++) {
        keep_away(&pool.members[k]);
    }
    atomic_store(&pool.inside, 0);
    atomic_fetch_add(&pool.jobs, 1);
    // A helper that holds the lock may have lost its core. Rather than wait for it, risk that it sleeps through this job.
    if (pthread_mutex_trylock(&pool.sleep_lock) == 0) {
        pthread_mutex_unlock(&pool.sleep_lock);
    }
    for (int k = 1; k < pool.threads; k++) {
        pthread_cond_signal(&pool.members[k].wake);
    }
}

static void await_helpers(void) {
    atomic_fetch_add(&pool.inside, CLOSED);
    const int64_t since = ggml_nd_now_ns();
    while (atomic_load(&pool.inside) != CLOSED && ggml_nd_now_ns() < since + PATIENCE_NS) {
    }
    for (int k = 1; k < pool.started && atomic_load(&pool.inside) != CLOSED; k++) {
        if (atomic_load(&pool.members[k].is_working)) {
            lend_core(&pool.members[k]);
        }
    }
    while (atomic_load(&pool.inside) != CLOSED) {
        ggml_nd_wait(since);
    }
}

void ggml_nd_pool_run(ggml_nd_task task, void * job, int parts, int threads) {
    // A second caller works alone, as the cores are in use already.
    if (threads == 1 || atomic_exchange(&pool.is_taken, true)) {
        task(job, 0, 1);
        return;
    }
    threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    if (pool.started < threads) {
        start_helpers(threads);
    }
    pool.task    = task;
    pool.job     = job;
    pool.parts   = parts;
    pool.threads = threads < pool.started ? threads : pool.started;
    for (int k = 0; k < pool.threads; k++) {
        atomic_store(&pool.members[k].next, first_part(k));
    }
    wake_helpers();
    work(0);
    await_helpers();
    atomic_store(&pool.is_taken, false);
}
