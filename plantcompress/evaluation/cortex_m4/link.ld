/* QEMU's mps2-an386 board, a Cortex-M4 with 4 MB each of code memory and RAM. */

MEMORY
{
    FLASH (rx) : ORIGIN = 0x00000000, LENGTH = 4M
    RAM (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}

ENTRY(handle_reset)

SECTIONS
{
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
    .bss : { bss_start = .; *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; } > RAM
    data_load_start = LOADADDR(.data);
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
    stack_limit = stack_top - 16K;
    ASSERT(bss_end <= stack_limit, "region RAM overflowed")
}
