/* Preloaded into Python, this puts all that the process allocates (tensors, and the code that LLVM
 * compiles) in one file in memory. arm_guest.c maps it at the same address, so pointers mean the
 * same in both processes.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shared_heap.h"

/* Region n is cut into blocks of 2^n bytes, so that an address tells its block's size.
 * Region 0 is for mmap, and is a stack. It never shrinks past code, since QEMU would not notice
 * that other code had taken its place. */
static size_t used[REGIONS], end_of_code;
static void *freed[REGIONS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
int shared_heap_file = -1;

static size_t region_of(void *p) { return ((uintptr_t)p - HEAP) / REGION; }

static void *take(int region, size_t size) {
    pthread_mutex_lock(&lock);
    if (shared_heap_file < 0) {
        shared_heap_file = memfd_create("heap", MFD_CLOEXEC);
        if (ftruncate(shared_heap_file, REGIONS * REGION) || !map_heap(shared_heap_file)) abort();
    }
    void *block = freed[region];
    if (block) {
        freed[region] = *(void **)block;
    } else if (size <= REGION - used[region]) {
        block = (void *)(HEAP + region * REGION + used[region]);
        used[region] += size;
    }
    pthread_mutex_unlock(&lock);
    return block;
}

void *malloc(size_t size) {
    int region = size <= 16 ? 4 : 64 - __builtin_clzl(size - 1);
    return region < REGIONS ? take(region, 1ul << region) : NULL;
}

void free(void *p) {
    if (region_of(p) >= REGIONS) return;
    pthread_mutex_lock(&lock);
    *(void **)p = freed[region_of(p)];
    freed[region_of(p)] = p;
    pthread_mutex_unlock(&lock);
}

size_t malloc_usable_size(void *p) { return p ? 1ul << region_of(p) : 0; }

void *calloc(size_t count, size_t size) {
    void *p = __builtin_mul_overflow(count, size, &size) ? NULL : malloc(size);
    return p ? memset(p, 0, size) : NULL;
}

void *realloc(void *old, size_t size) {
    if (old && size <= malloc_usable_size(old)) return old;
    void *p = malloc(size);
    if (p && old) memcpy(p, old, malloc_usable_size(old)), free(old);
    return p;
}

void *memalign(size_t alignment, size_t size) { return malloc(size < alignment ? alignment : size); }
void *aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void **p, size_t alignment, size_t size) {
    return (*p = memalign(alignment, size)) ? 0 : ENOMEM;
}

void *mmap(void *at, size_t size, int protection, int flags, int file, off_t offset) {
    if (flags & MAP_ANONYMOUS && !(flags & MAP_FIXED))
        return take(0, (size + 4095) & -4096) ?: MAP_FAILED;
    return (void *)syscall(SYS_mmap, at, size, (long)protection, (long)flags, (long)file, offset);
}
void *mmap64(void *, size_t, int, int, int, off_t) __attribute__((alias("mmap"), copy(mmap)));

int munmap(void *p, size_t size) {
    if (region_of(p)) return syscall(SYS_munmap, p, size);
    size_t start = (uintptr_t)p - HEAP;
    madvise(p, size, MADV_REMOVE);
    pthread_mutex_lock(&lock);
    if (start >= end_of_code && start + size == used[0]) used[0] = start;
    pthread_mutex_unlock(&lock);
    return 0;
}

int mprotect(void *p, size_t size, int protection) {
    if (region_of(p)) return syscall(SYS_mprotect, p, size, (long)protection);
    if (protection & PROT_EXEC) end_of_code = used[0];
    return 0;
}

/* A child would write to its parent's heap. subprocess is safe, since it uses vfork. */
pid_t fork(void) { return errno = ENOSYS, -1; }
