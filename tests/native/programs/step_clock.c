// Preloaded beside heaptrack, it makes a recording the same on an idle machine and a busy one.
//
// From the program's first sleep, the clock moves only by what the program sleeps. At each tick of heaptrack's timer,
// the program waits until that time has been written. In a process that heaptrack does not record, nothing changes.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <semaphore.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SECOND 1000000000L
#define TICK (SECOND / 100)

static _Atomic long now, written;  // nanoseconds. `now` is 0 until the first sleep
static sem_t tick_is_due;

__attribute__((constructor)) static void set_up(void) { sem_init(&tick_is_due, 0, 0); }

static long nanoseconds(const struct timespec* time) { return time->tv_sec * SECOND + time->tv_nsec; }
static struct timespec split(long time) { return (struct timespec){time / SECOND, time % SECOND}; }

static long real_time(void) {
    struct timespec time;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &time);
    return nanoseconds(&time);
}

static int really_sleep_until(long end) {
    struct timespec time = split(end);
    return syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

int clock_gettime(clockid_t clock, struct timespec* time) {
    if (clock != CLOCK_MONOTONIC || !now) return syscall(SYS_clock_gettime, clock, time);
    *time = split(now);
    return 0;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec* time, struct timespec* left) {
    static _Atomic int is_recorded = -1;
    if (is_recorded < 0) is_recorded = dlsym(RTLD_DEFAULT, "heaptrack_stop") != NULL;
    if (!is_recorded) return syscall(SYS_clock_nanosleep, clock, flags, time, left) ? EINTR : 0;
    long start = now ? now : real_time();
    long end = nanoseconds(time) + (flags & TIMER_ABSTIME ? 0 : start);
    // The clock never runs ahead of the real one, by which unleak limits what it reads.
    if (really_sleep_until(end)) return EINTR;
    now = end > start ? end : start;
    if (written / TICK < now / TICK) sem_post(&tick_is_due);
    while (written / TICK < now / TICK) really_sleep_until(real_time() + TICK / 100);
    return 0;
}

int nanosleep(const struct timespec* time, struct timespec* left) {
    static long woken_at;
    Dl_info caller;
    if (!dladdr(__builtin_return_address(0), &caller) || !strstr(caller.dli_fname, "libheaptrack")) {
        return (errno = clock_nanosleep(CLOCK_MONOTONIC, 0, time, left)) ? -1 : 0;
    }
    written = woken_at;
    struct timespec latest = split(real_time() + TICK);
    sem_clockwait(&tick_is_due, CLOCK_MONOTONIC, &latest);
    woken_at = now;
    return 0;
}
