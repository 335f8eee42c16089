/* AMX for an x86-64 CPU that lacks it. Preloaded into a process, this catches the SIGILL that each
 * tile instruction raises, and carries the instruction out as Intel's manual specifies.
 * Where the hardware would fault, the process dies of the same signal, after a line that says why.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <xmmintrin.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64 };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} Config;

typedef union {
    int8_t i8[ROW_BYTES];
    uint8_t u8[ROW_BYTES];
    uint16_t bf16[ROW_BYTES / 2];
    uint32_t u32[ROW_BYTES / 4];
    float f32[ROW_BYTES / 4];
} Row;

typedef struct {
    int opcode, prefix, length;
    int reg, rm, vvvv; /* the three fields that can name a tile */
    int in_memory, has_sib;
    uint8_t *base;
    int64_t stride; /* the scaled index */
} Instruction;

static __thread Config config;
static __thread Row tiles[TILES][ROWS];
static atomic_int permitted;
atomic_long amx_products; /* lets a test see that the tiles were really used */

static void require(int condition, int signal_number, const char *otherwise) {
    if (condition) return;
    dprintf(2, "AMX fault: %s\n", otherwise);
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

static int64_t general_register(const greg_t *saved, int number) {
    static const int places[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                 REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                 REG_R12, REG_R13, REG_R14, REG_R15};
    return saved[places[number]];
}

/* Every tile instruction is a three-byte VEX prefix for map 0F38, an opcode and a ModRM operand. */
static Instruction decode(const greg_t *saved) {
    const uint8_t *start = (const uint8_t *)saved[REG_RIP], *next = start + 5;
    require(start[0] == 0xC4 && (start[1] & 0x1F) == 2 && !(start[2] & 0x84), SIGILL,
            "the illegal instruction is not one of AMX's");
    int r = ~start[1] >> 4 & 8, x = ~start[1] >> 3 & 8, b = ~start[1] >> 2 & 8;
    int mod = start[4] >> 6, base = start[4] & 7;
    Instruction in = {.opcode = start[3], .prefix = start[2] & 3, .vvvv = ~start[2] >> 3 & 15,
                      .reg = r | (start[4] >> 3 & 7), .rm = b | base, .in_memory = mod != 3};
    if (in.in_memory) {
        if ((in.has_sib = base == 4)) {
            int sib = *next++, index = x | (sib >> 3 & 7);
            in.stride = index == 4 ? 0 : general_register(saved, index) * (1 << (sib >> 6));
            base = sib & 7;
        }
        int no_base = mod == 0 && base == 5;
        int32_t displacement = mod == 1 ? (int8_t)*next++ : 0;
        if (mod == 2 || no_base) memcpy(&displacement, next, 4), next += 4;
        int64_t origin = in.has_sib ? 0 : (int64_t)next;
        in.base = (uint8_t *)((no_base ? origin : general_register(saved, b | base)) + displacement);
    }
    in.length = next - start;
    return in;
}

static void release(void) {
    memset(&config, 0, sizeof config);
    memset(tiles, 0, sizeof tiles);
}

static void configure(const uint8_t *address) {
    Config wanted;
    memcpy(&wanted, address, sizeof wanted);
    release();
    if (wanted.palette == 0) return;
    require(wanted.palette == 1, SIGSEGV, "the palette must be 0 or 1");
    for (int i = 0; i < 14; i++) require(!wanted.reserved[i], SIGSEGV, "a reserved byte is set");
    for (int t = 0; t < 16; t++) {
        int rows = wanted.rows[t], bytes = wanted.row_bytes[t];
        require(t < TILES || !(rows | bytes), SIGSEGV, "there are only 8 tiles");
        require(rows <= ROWS && bytes <= ROW_BYTES, SIGSEGV, "a tile is at most 16 rows of 64 bytes");
        require(!rows == !bytes, SIGSEGV, "a tile needs both rows and bytes, or neither");
    }
    config = wanted;
}

static Row *tile(int t) {
    require(config.palette, SIGILL, "this thread has not configured the tiles");
    require(t < TILES && config.rows[t], SIGILL, "the configuration leaves this tile out");
    require(permitted, SIGILL, "the process has not asked arch_prctl for the tiles");
    return tiles[t];
}

static Row *tile_of_dwords(int t) {
    Row *rows = tile(t);
    require(config.row_bytes[t] % 4 == 0, SIGILL, "a row's bytes must be a multiple of 4");
    return rows;
}

static void move(Instruction in, int storing) {
    Row *rows = tile_of_dwords(in.reg);
    require(config.start_row < config.rows[in.reg], SIGILL, "start_row is past the last row");
    for (int m = config.start_row; m < config.rows[in.reg]; m++) {
        void *memory = in.base + m * in.stride, *row = rows + m;
        memcpy(storing ? memory : row, storing ? row : memory, config.row_bytes[in.reg]);
    }
}

static float widen(uint16_t bf16) {
    union { uint32_t bits; float value; } number = {(uint32_t)bf16 << 16};
    return number.value;
}

/* Even and odd elements are summed apart, and only then added to the destination. */
static void add_bfloat16(Row *c, const Row *a, const Row *b, int depth, int width) {
    float sums[ROW_BYTES / 2] = {0};
    for (int k = 0; k < depth; k++)
        for (int n = 0; n < 2 * width; n++)
            sums[n] = fmaf(widen(a->bf16[2 * k + n % 2]), widen(b[k].bf16[n]), sums[n]);
    for (int n = 0; n < width; n++) c->f32[n] += sums[2 * n] + sums[2 * n + 1];
}

static void add_bytes(Row *c, const Row *a, const Row *b, int depth, int width, int prefix) {
    int a_signed = prefix == PREFIX_F2 || prefix == PREFIX_F3;
    int b_signed = prefix == PREFIX_F2 || prefix == PREFIX_66;
    for (int k = 0; k < 4 * depth; k++)
        for (int n = 0, at = k % 4; n < width; n++, at += 4)
            c->u32[n] += (a_signed ? a->i8[k] : a->u8[k]) *
                         (b_signed ? b[k / 4].i8[at] : b[k / 4].u8[at]);
}

static void multiply(Instruction in) {
    int c = in.reg, a = in.rm, b = in.vvvv;
    Row *sums = tile_of_dwords(c), *left = tile_of_dwords(a), *right = tile_of_dwords(b);
    int depth = config.rows[b], width = config.row_bytes[c] / 4;
    require(c != a && c != b && a != b, SIGILL, "a product needs three different tiles");
    require(config.rows[c] == config.rows[a] && config.row_bytes[a] == 4 * depth &&
                config.row_bytes[b] == 4 * width,
            SIGILL, "the shapes of a product's tiles do not fit");
    /* Round to nearest, and flush subnormals. Returning from the handler restores the MXCSR. */
    _mm_setcsr(0x9FC0);
    for (int m = 0; m < config.rows[c]; m++)
        if (in.opcode == 0x5C) add_bfloat16(sums + m, left + m, right, depth, width);
        else add_bytes(sums + m, left + m, right, depth, width, in.prefix);
    amx_products++;
}

static void execute(Instruction in) {
    int state = in.opcode == 0x49 && !in.vvvv, whole = state && !in.reg;
    if (whole && in.in_memory && in.prefix == NO_PREFIX) return configure(in.base + in.stride);
    if (whole && in.in_memory && in.prefix == PREFIX_66)
        return (void)memcpy(in.base + in.stride, &config, sizeof config);
    if (whole && !in.in_memory && !in.rm && in.prefix == NO_PREFIX) return release();
    if (state && !in.in_memory && !in.rm && in.prefix == PREFIX_F2)
        memset(tile(in.reg), 0, sizeof tiles[0]);
    else if (in.opcode == 0x4B && !in.vvvv && in.has_sib && in.prefix != NO_PREFIX)
        move(in, in.prefix == PREFIX_F3);
    else if (!in.in_memory && (in.opcode == 0x5E || (in.opcode == 0x5C && in.prefix == PREFIX_F3)))
        multiply(in);
    else
        require(0, SIGILL, "the illegal instruction is not one of AMX's");
    config.start_row = 0;
}

static void on_illegal_instruction(int number, siginfo_t *info, void *context) {
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    Instruction in = decode(saved);
    execute(in);
    saved[REG_RIP] += in.length;
}

static long (*real_syscall)(long, ...);

__attribute__((constructor)) static void install(void) {
    struct sigaction action = {.sa_sigaction = on_illegal_instruction,
                               .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigaction(SIGILL, &action, NULL);
    real_syscall = dlsym(RTLD_NEXT, "syscall");
}

/* Linux lends the tiles only to a process that has asked, by either of these two functions. */
long syscall(long number, ...) {
    long a[6];
    va_list arguments;
    va_start(arguments, number);
    for (int i = 0; i < 6; i++) a[i] = va_arg(arguments, long);
    va_end(arguments);
    if ((int)number == SYS_arch_prctl && (int)a[0] == REQUEST_PERMISSION && a[1] == TILE_DATA)
        return permitted = 1, 0;
    if (!real_syscall) install(); /* another library's constructor may run before ours */
    return real_syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

int arch_prctl(int code, unsigned long argument) { return syscall(SYS_arch_prctl, code, argument); }
