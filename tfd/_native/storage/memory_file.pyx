# Lets libsndfile read a file from memory. Callbacks in Python would take the GIL twice for each MP3 frame.

ctypedef struct MemoryFile:
    int64_t address
    int64_t size
    int64_t position


cdef int64_t memory_size(MemoryFile* file) noexcept nogil:
    return file.size


cdef int64_t memory_seek(int64_t offset, int whence, MemoryFile* file) noexcept nogil:
    cdef uint64_t base = file.position if whence == 1 else file.size if whence == 2 else 0
    cdef int64_t position = <int64_t>(base + <uint64_t>offset)
    if position < 0:
        return -1
    file.position = position
    return position


cdef int64_t memory_read(void* out, int64_t count, MemoryFile* file) noexcept nogil:
    count = min(count, file.size - file.position)
    if count <= 0:
        return 0
    memcpy(out, <uint8_t*><uintptr_t>file.address + file.position, count)
    file.position += count
    return count


cdef int64_t memory_tell(MemoryFile* file) noexcept nogil:
    return file.position


def memory_file_callbacks():
    """Return the addresses that fill an SF_VIRTUAL_IO. Their user data is a MemoryFile."""
    return <size_t>&memory_size, <size_t>&memory_seek, <size_t>&memory_read, 0, <size_t>&memory_tell
