"""Keep the allocator from handing every chunk's memory back to the kernel."""


def keep_chunks_on_the_heap() -> None:
    """glibc maps each block over 128 KiB afresh and trims its heap eagerly, so a stream of large chunks spends most
    of its time in page faults. Freeing one larger block, never touched, raises both thresholds (see mallopt(3))."""
    bytes(8 << 20)
