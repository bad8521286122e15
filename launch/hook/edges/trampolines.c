/* dlsym and dlopen, in assembly. Both answer by who calls them, so they must be reached with the program's own
 * return address. Each asks lookups.c where to go on, and jumps there with the stack as it found it. */
#if defined(__x86_64__)
#define TRAMPOLINE(name)                                                                               \
    __asm__(".pushsection .text; .globl " #name "; .type " #name ", @function\n" #name ": .cfi_startproc\n" \
            "endbr64; mov (%rsp), %rdx\n"                                                              \
            "push %rdi; push %rsi; push %rdx; .cfi_adjust_cfa_offset 24\n"                             \
            "call choose_" #name "\n"                                                                  \
            "pop %rdx; pop %rsi; pop %rdi; .cfi_adjust_cfa_offset -24\n"                               \
            "jmp *%rax\n"                                                                              \
            ".cfi_endproc; .size " #name ", . - " #name "; .popsection");
#elif defined(__aarch64__)
#define TRAMPOLINE(name)                                                                               \
    __asm__(".pushsection .text; .balign 4; .globl " #name "; .type " #name ", %function\n" #name ": .cfi_startproc\n" \
            "hint 34; mov x2, x30\n"                                                                   \
            "stp x29, x30, [sp, -32]!; .cfi_def_cfa_offset 32; .cfi_offset 29, -32; .cfi_offset 30, -24\n" \
            "stp x0, x1, [sp, 16]\n"                                                                   \
            "bl choose_" #name "; mov x16, x0\n"                                                       \
            "ldp x0, x1, [sp, 16]\n"                                                                   \
            "ldp x29, x30, [sp], 32; .cfi_def_cfa_offset 0; .cfi_restore 29; .cfi_restore 30\n"        \
            "br x16\n"                                                                                 \
            ".cfi_endproc; .size " #name ", . - " #name "; .popsection");
#else
#define TRAMPOLINE(name) extern int no_##name;
#endif

TRAMPOLINE(dlsym)
TRAMPOLINE(dlopen)
