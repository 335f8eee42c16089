/* The compiler's own AMX intrinsics, for test_amx.py to call. */
#include <immintrin.h>

void configure(const void *config) { _tile_loadconfig(config); }
void read_config(void *config) { _tile_storeconfig(config); }
void release(void) { _tile_release(); }
void zero(void) { _tile_zero(0); }
void store(void *c, long stride) { _tile_stored(0, c, stride); }

void load(const void *c, const void *a, const void *b, long stride) {
    _tile_loadd(0, c, stride);
    _tile_loadd(3, a, stride);
    _tile_stream_loadd(7, b, stride);
}

void tdpbf16ps(void) { _tile_dpbf16ps(0, 3, 7); }
void tdpbssd(void) { _tile_dpbssd(0, 3, 7); }
void tdpbsud(void) { _tile_dpbsud(0, 3, 7); }
void tdpbusd(void) { _tile_dpbusd(0, 3, 7); }
void tdpbuud(void) { _tile_dpbuud(0, 3, 7); }

/* tdpbssd tmm0, tmm3, tmm3, which the assembler refuses */
void square(void) { __asm__ volatile(".byte 0xC4, 0xE2, 0x63, 0x5E, 0xC3"); }

/* Tile 0 of 16 rows, by way of the addressing modes that the intrinsics do not choose. */
void copy(const char *from, char *to) {
    static const char config[64] = {[0] = 1, [16] = 64, [48] = 16};
    __asm__ volatile("ldtilecfg %2\n"
                     "lea 8(%0), %%r13\n mov $16, %%r12\n tileloadd -8(%%r13,%%r12,4), %%tmm0\n"
                     "mov $-8, %%r9\n tilestored %%tmm0, 960(%1,%%r9,8)"
                     :
                     : "r"(from), "r"(to), "m"(config)
                     : "r9", "r12", "r13", "memory");
}
