/* Runs under QEMU as `arm_guest HEAP_FILE LISTENER`, and calls the functions that it is asked to.
 * Each of Python's threads connects once, and gets a thread here.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared_heap.h"

/* ARM passes eight floats and eight integers in registers, and further integers on the stack.
 * A function ignores those that it does not expect, so this one call suits them all. */
typedef struct {
    long (*function)();
    double f[8];
    long i[64];
} Call;

#define EIGHT(a, n) a[n], a[n + 1], a[n + 2], a[n + 3], a[n + 4], a[n + 5], a[n + 6], a[n + 7]

static long find(const char *name) { return (long)dlsym(RTLD_DEFAULT, name); }

static void *serve(void *connection) {
    Call c;
    while (recv((long)connection, &c, sizeof c, MSG_WAITALL) == sizeof c) {
        long (*function)() = c.function ?: find;
        long result = function(EIGHT(c.f, 0), EIGHT(c.i, 0), EIGHT(c.i, 8), EIGHT(c.i, 16),
                               EIGHT(c.i, 24), EIGHT(c.i, 32), EIGHT(c.i, 40), EIGHT(c.i, 48),
                               EIGHT(c.i, 56));
        send((long)connection, &result, sizeof result, 0);
    }
    close((long)connection);
    return NULL;
}

/* The thread pool sleeps on Python's locks, which on Linux are semaphores. */
sem_t *PyThread_allocate_lock(void) {
    sem_t *lock = malloc(sizeof *lock);
    sem_init(lock, 0, 1);
    return lock;
}

int PyThread_acquire_lock(sem_t *lock, int wait) { return !(wait ? sem_wait : sem_trywait)(lock); }
void PyThread_release_lock(sem_t *lock) { sem_post(lock); }

int main(int count, char **arguments) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!map_heap(atoi(arguments[1]))) return 1;
    for (long connection; (connection = accept(atoi(arguments[2]), NULL, NULL)) >= 0;) {
        pthread_t thread;
        pthread_create(&thread, NULL, serve, (void *)connection);
        pthread_detach(thread);
    }
    return 1;
}
