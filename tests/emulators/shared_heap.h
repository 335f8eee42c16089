/* Where the heap of shared_heap.c lies: far from all that Linux or QEMU would choose. */
#define HEAP (1ul << 44)
#define REGION (1ul << 31)
#define REGIONS 31

static int map_heap(int file) {
    long all = PROT_READ | PROT_WRITE | PROT_EXEC, flags = MAP_SHARED | MAP_FIXED | MAP_NORESERVE;
    return syscall(SYS_mmap, HEAP, REGIONS * REGION, all, flags, (long)file, 0l) == HEAP;
}
