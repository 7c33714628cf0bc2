/* The firmware whose flash, RAM and instructions are measured: startup code and a minimal application.
 *
 * It streams the frames of frames.bin into the model through semihosting, and writes results.bin: one
 * frame_record and the logits for each frame, then the peak stack size in bytes.
 *
 * FRAME_WIDTH, FRAME_HEIGHT, FRAME_FORMAT and FRAME_ROW_BYTES are defined on the command line. */

#include "model.h"

#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define CPACR_FPU_ACCESS (15u << 20)
#define TIMER_CONTROL (*(volatile uint32_t *)0x40000000)
#define TIMER_VALUE (*(volatile uint32_t *)0x40000004)
#define TIMER_RELOAD (*(volatile uint32_t *)0x40000008)
#define UNUSED_STACK_WORD 0xA5C3E187u

enum { SYS_OPEN = 0x01, SYS_WRITE = 0x05, SYS_READ = 0x06, SYS_EXIT_EXTENDED = 0x20 };
enum { MODE_READ_BINARY = 1, MODE_WRITE_BINARY = 5 };
enum { REASON_APPLICATION_EXIT = 0x20026 };
enum { STATUS_SUCCESS = 0, STATUS_SELF_TEST_FAILED = 3, STATUS_INVALID_FRAME = 4, STATUS_FAULT = 5 };

typedef struct {
    uint32_t tick_count;
    int32_t class_index;
    float probability;
    float outlier_score;
    int32_t unsure;
} frame_record;

extern uint32_t data_start[], data_end[], data_load_start[], bss_start[], bss_end[];
extern uint32_t stack_limit[], stack_top[];

static int32_t call_host(uint32_t operation, uint32_t first, uint32_t second, uint32_t third)
{
    const uint32_t arguments[] = {first, second, third};
    register uint32_t r0 __asm__("r0") = operation;
    register const uint32_t *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return (int32_t)r0;
}

static void exit_emulator(uint32_t status)
{
    call_host(SYS_EXIT_EXTENDED, REASON_APPLICATION_EXIT, status, 0);
}

/* Return whether `input` had another frame, which is then classified. */
static int classify_next_frame(int32_t input, model_result *result)
{
    static uint8_t row[FRAME_ROW_BYTES];
    if (model_begin_frame(FRAME_WIDTH, FRAME_HEIGHT, FRAME_FORMAT) != MODEL_OK) {
        exit_emulator(STATUS_INVALID_FRAME);
    }
    do {
        if (call_host(SYS_READ, input, (uint32_t)row, sizeof row) != 0) {
            return 0;
        }
    } while (model_push_row(row) > 0);
    return model_get_class_name(model_get_result(result, NULL)) != NULL;
}

static uint32_t measure_stack_bytes(void)
{
    const volatile uint32_t *word = stack_limit;
    while (*word == UNUSED_STACK_WORD) {
        word++;
    }
    return (uint32_t)stack_top - (uint32_t)word;
}

/* Not inlined, so that no floating-point instruction can precede the enabling of the FPU. */
__attribute__((noinline)) static uint32_t run_application(void)
{
    static const char input_name[] = "frames.bin";
    static const char output_name[] = "results.bin";
    if (model_run_self_test() != MODEL_OK) {
        return STATUS_SELF_TEST_FAILED;
    }
    const int32_t input = call_host(SYS_OPEN, (uint32_t)input_name, MODE_READ_BINARY, sizeof input_name - 1);
    const int32_t output =
        call_host(SYS_OPEN, (uint32_t)output_name, MODE_WRITE_BINARY, sizeof output_name - 1);
    TIMER_RELOAD = UINT32_MAX;
    TIMER_CONTROL = 1;
    for (;;) {
        model_result result;
        TIMER_VALUE = UINT32_MAX;
        if (!classify_next_frame(input, &result)) {
            break;
        }
        const frame_record record = {UINT32_MAX - TIMER_VALUE, result.class_index, result.probability,
                                     result.outlier_score, result.unsure};
        call_host(SYS_WRITE, output, (uint32_t)&record, sizeof record);
        call_host(SYS_WRITE, output, (uint32_t)result.logits, MODEL_CLASS_COUNT * sizeof(float));
    }
    const uint32_t stack_bytes = measure_stack_bytes();
    call_host(SYS_WRITE, output, (uint32_t)&stack_bytes, sizeof stack_bytes);
    return STATUS_SUCCESS;
}

void handle_reset(void)
{
    CPACR |= CPACR_FPU_ACCESS;
    __asm__ volatile("dsb\n isb" ::: "memory");
    const uint32_t *source = data_load_start;
    for (volatile uint32_t *word = data_start; word < data_end; word++) {
        *word = *source++;
    }
    for (volatile uint32_t *word = bss_start; word < bss_end; word++) {
        *word = 0;
    }
    uint32_t *stack_pointer;
    __asm__ volatile("mov %0, sp" : "=r"(stack_pointer));
    for (volatile uint32_t *word = stack_limit; word < stack_pointer; word++) {
        *word = UNUSED_STACK_WORD;
    }
    exit_emulator(run_application());
}

static void handle_fault(void)
{
    exit_emulator(STATUS_FAULT);
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *initial_stack_pointer;
    void (*handlers[3])(void); /* Reset, NMI, and HardFault, to which every other fault escalates. */
} vector_table = {stack_top, {handle_reset, handle_fault, handle_fault}};
