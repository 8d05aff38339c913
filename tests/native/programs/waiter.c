// Waits in the system calls that a stop would interrupt, and counts the signals that it sends itself.
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <time.h>

static atomic_long interruptions, sent, received, is_over;

static void count(int number) { received++; }

static void* wait_for_events(void* timeout) {
    struct epoll_event event;
    int poll = epoll_create1(0);
    while (!is_over) interruptions += epoll_wait(poll, &event, 1, (long)timeout) < 0;
    return NULL;
}

static void* send_signals(void* unused) {
    for (; !is_over; sent++) raise(SIGUSR1);
    return NULL;
}

int main(void) {
    signal(SIGUSR1, count);
    signal(SIGCONT, count);
    pthread_t timed, endless, sender;
    pthread_create(&timed, NULL, wait_for_events, (void*)500L);
    pthread_create(&endless, NULL, wait_for_events, (void*)-1L);
    pthread_create(&sender, NULL, send_signals, NULL);
    sigset_t none;
    sigemptyset(&none);
    for (int round = 0; round < 12; round++) {
        interruptions += sigtimedwait(&none, NULL, &(struct timespec){0, 100000000}) < 0 && errno == EINTR;
    }
    is_over = 1;
    pthread_join(timed, NULL);
    pthread_join(sender, NULL);
    printf("%ld interruptions, %ld signals too few\n", (long)interruptions, sent - received);
}
