/* Read-only file mappings that survive their file shrinking.
 *
 * Touching a mapped page past the end of its file raises SIGBUS. The handler maps zeros over the rest
 * of that mapping and flags it as faulted; a reader checks the flag after it has copied its bytes, and
 * throws them away if it is set. Faults in memory that is not ours go to the previous handler. */
#ifndef TFD_GUARD_H
#define TFD_GUARD_H

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "../base/platform.h"

/* A quarter of Linux's default limit on a process's mappings. */
enum { REGION_LIMIT = 16384 };

typedef struct {
    uint8_t *base;
    size_t size;
    int faulted;
} Region;

static Region regions[REGION_LIMIT];
static int regions_high, regions_first_free, regions_live;
static size_t page_size;

/* Guards the kernel's process-wide state. Never held across I/O or while waiting for the GIL. */
static pthread_mutex_t kernel_mutex = PTHREAD_MUTEX_INITIALIZER;
static void kernel_lock(void) { pthread_mutex_lock(&kernel_mutex); }
static void kernel_unlock(void) { pthread_mutex_unlock(&kernel_mutex); }

static struct sigaction guard_previous;
static volatile sig_atomic_t guard_passed_on;
static long guard_tick = -1;

/* A coarse clock, in units of about a millisecond. */
static inline long guard_now(void) {
    struct timespec t;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &t);
#else
    clock_gettime(CLOCK_MONOTONIC, &t);
#endif
    return (long)t.tv_sec * 1024 + (t.tv_nsec >> 20);
}

/* faulthandler, enabled since the last check, reports a fault, restores our handler and raises it again,
 * without its address. Returning lets the instruction fault again, this time straight to us. */
static int guard_is_relayed(const siginfo_t *info) {
#ifdef SI_TKILL
    long tick = __atomic_load_n(&guard_tick, __ATOMIC_ACQUIRE);
    return info->si_code == SI_TKILL && info->si_pid == getpid() && !guard_passed_on && tick >= 0 &&
           guard_now() - tick < 256 && __atomic_exchange_n(&guard_tick, -1, __ATOMIC_ACQ_REL) >= 0;
#else
    return 0;
#endif
}

static void guard_handle(int signal_number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    uintptr_t address = (uintptr_t)info->si_addr;
    int high = __atomic_load_n(&regions_high, __ATOMIC_ACQUIRE);
    for (int i = 0; i < high; i++) {
        uintptr_t base = (uintptr_t)__atomic_load_n(&regions[i].base, __ATOMIC_ACQUIRE);
        if (!base || address - base >= regions[i].size) continue;
        uintptr_t page = address - address % page_size;
        __atomic_store_n(&regions[i].faulted, 1, __ATOMIC_SEQ_CST);
        size_t rest = base + regions[i].size - page;
        int access = rest > page_size ? PROT_READ : PROT_READ | PROT_WRITE; /* For `region_mark`. */
        if (mmap((void *)page, rest, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) break;
        errno = saved_errno;
        return;
    }
    if (guard_is_relayed(info)) return;
    /* The previous handler may itself chain to ours, and would send the signal back for ever. */
    int again = guard_passed_on;
    guard_passed_on = 1;
    if (again || guard_previous.sa_handler == SIG_DFL || guard_previous.sa_handler == SIG_IGN) {
        signal(signal_number, SIG_DFL);
        raise(signal_number);
    } else if (guard_previous.sa_flags & SA_SIGINFO) {
        guard_previous.sa_sigaction(signal_number, info, context);
    } else {
        guard_previous.sa_handler(signal_number);
    }
    guard_passed_on = 0;
    errno = saved_errno;
}

static void guard_install(void) {
    struct sigaction current, ours = {0};
    kernel_lock();
    if (sigaction(SIGBUS, NULL, &current) == 0 && current.sa_sigaction != guard_handle) {
        guard_previous = current;
        ours.sa_sigaction = guard_handle;
        ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
        sigemptyset(&ours.sa_mask);
        sigaction(SIGBUS, &ours, NULL);
    }
    kernel_unlock();
}

/* Call before touching a mapping. PyTorch's workers and faulthandler install handlers over ours, and
 * asking the system costs as much as a lookup, so it is asked once per clock tick (1 to 10 ms). */
static inline void guard_arm(void) {
    long tick = guard_now();
    if (tick != __atomic_load_n(&guard_tick, __ATOMIC_ACQUIRE)) {
        guard_install();
        __atomic_store_n(&guard_tick, tick, __ATOMIC_RELEASE);
    }
}

static void guard_after_fork(void) {
    guard_tick = -1;
    kernel_unlock();
}

static void guard_init(void) {
    page_size = (size_t)sysconf(_SC_PAGESIZE);
    pthread_atfork(kernel_lock, kernel_unlock, guard_after_fork);
}

/* Returns NULL with errno set on failure, or when `limit` regions exist already. */
static Region *region_map(int fd, size_t size, int limit) {
    Region *region = NULL;
    void *base = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) return NULL;
    kernel_lock();
    if (regions_live < limit) {
        while (regions[regions_first_free].base) regions_first_free++;
        region = &regions[regions_first_free];
        region->size = size;
        region->faulted = 0;
        __atomic_store_n(&region->base, (uint8_t *)base, __ATOMIC_RELEASE);
        if (regions_first_free >= regions_high)
            __atomic_store_n(&regions_high, regions_first_free + 1, __ATOMIC_RELEASE);
        regions_live++;
    }
    kernel_unlock();
    if (!region) {
        munmap(base, size);
        errno = ENOMEM;
    }
    return region;
}

static void region_unmap(Region *region) {
    uint8_t *base = region->base;
    size_t size = region->size;
    kernel_lock();
    __atomic_store_n(&region->base, (uint8_t *)NULL, __ATOMIC_RELEASE);
    if (region - regions < regions_first_free) regions_first_free = (int)(region - regions);
    regions_live--;
    kernel_unlock();
    munmap(base, size);
}

/* The fence keeps the caller's reads of the mapping ahead of this one. */
static inline int region_faulted(Region *region) {
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return __atomic_load_n(&region->faulted, __ATOMIC_RELAXED);
}

static inline void region_prefer_huge_pages(Region *region) {
#ifdef MADV_HUGEPAGE
    madvise(region->base, region->size, MADV_HUGEPAGE);
#endif
}

static inline void region_will_need(Region *region, size_t offset, size_t size) {
    for (size_t at = offset - offset % page_size, end = offset + size; at < end; at += LARGEST_ADVICE)
        madvise(region->base + at, end - at < LARGEST_ADVICE ? end - at : LARGEST_ADVICE, MADV_WILLNEED);
}

#endif
