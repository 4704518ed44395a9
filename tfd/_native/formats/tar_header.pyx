# Tar headers: v7, ustar, GNU and pax. One entry is a chain of them, and ends with the one for the member.

cdef enum:
    TAR_BLOCK = 512
    TAR_MAX_HEADERS = 16 << 20
    TAR_MAX_NAME = 65535

cdef enum EntryKind:
    ENTRY_FILE
    ENTRY_SPARSE
    ENTRY_HARDLINK
    ENTRY_SYMLINK
    ENTRY_DIRECTORY
    ENTRY_OTHER

cdef enum TarState:
    TAR_ENTRY
    TAR_CUT
    TAR_ZEROS
    TAR_BAD_HEADER
    TAR_BAD_PAX
    TAR_LONG_HEADERS
    TAR_LONG_NAME
    TAR_LONE_ZEROS

TAR_STATES = ("entry", "cut", "zeros", "bad header", "bad pax", "long headers", "long name", "lone zeros")

# The spans point into the parsed bytes. A NULL pointer means "not given".
ctypedef struct Entry:
    size_t header_size      # Or, if the chain is truncated, how many bytes are needed to go on.
    uint64_t size
    uint64_t stored
    EntryKind kind
    Span prefix
    Span name
    Span link
    Span global_name
    Span global_link
    bint map_in_data

# What the earlier headers of a chain say about the member.
ctypedef struct Overrides:
    Span name
    Span link
    Span sparse_name
    int64_t size
    int64_t real_size
    bint map_in_data


cdef inline uint64_t tar_padded(uint64_t size) noexcept nogil:
    return (size + TAR_BLOCK - 1) & ~(<uint64_t>TAR_BLOCK - 1)


cdef inline Span tar_string(const uint8_t* p, size_t n) noexcept nogil:
    cdef const uint8_t* end = <const uint8_t*>memchr(p, 0, n)
    return span_at(p, n if end == NULL else end - p)


cdef inline bint span_is(Span span, const char* text) noexcept nogil:
    return span_equal(span, span_at(<const uint8_t*>text, strlen(text)))


cdef int64_t tar_number(const uint8_t* p, size_t n) noexcept nogil:
    """Parse an octal or base-256 field. Returns -1 if it is neither, or is negative, or is absurdly large."""
    cdef int64_t value = 0
    cdef size_t i = 0
    if p[0] == 0x80:
        for i in range(1, n):
            if value >> 52:
                return -1
            value = value << 8 | p[i]
        return value
    while i < n and p[i] == b" ":
        i += 1
    while i < n and b"0" <= p[i] <= b"7":
        value = value * 8 + p[i] - ord("0")
        i += 1
    while i < n and p[i] == b" ":
        i += 1
    return value if i == n or p[i] == 0 else -1


cdef int64_t take_decimal(Span* text, int separator) noexcept nogil:
    """Read digits, which must end at `separator` or with the text. -1 if they do not."""
    cdef int64_t value = 0
    cdef size_t i = 0
    while i < text.n and b"0" <= text.p[i] <= b"9":
        if value >> 56:
            return -1
        value = value * 10 + text.p[i] - ord("0")
        i += 1
    if i == 0 or (i < text.n and text.p[i] != separator):
        return -1
    text[0] = span_after(text[0], min(i + 1, text.n))
    return value


cdef TarState tar_block_state(const uint8_t* block) noexcept nogil:
    cdef uint32_t total = 0, high = 0
    cdef int i
    cdef uint64_t word, lanes = 0
    for i in range(TAR_BLOCK // 8):     # Four sums of 16 bits side by side, none of which can overflow.
        word = load64(block + 8 * i)
        lanes += (word & 0x00FF00FF00FF00FFULL) + (word >> 8 & 0x00FF00FF00FF00FFULL)
    for i in range(4):
        total += lanes >> (16 * i) & 0xFFFF
    if total == 0:
        return TAR_ZEROS
    for i in range(148, 156):
        total += ord(" ") - block[i]
    cdef int64_t stated = tar_number(block + 148, 8)
    if stated != total:
        # Some old writers summed signed bytes.
        for i in range(TAR_BLOCK):
            high += block[i] >> 7 if i < 148 or i >= 156 else 0
        if stated <= 0 or stated != <int64_t>total - 256 * <int64_t>high:
            return TAR_BAD_HEADER
    return TAR_ENTRY if tar_number(block + 124, 12) >= 0 else TAR_BAD_HEADER


cdef int pax_parse(Span records, Overrides* found, Vec* sparse_map) except -1 nogil:
    """Read records of the form "<length> <key>=<value>\\n". Returns 0 if they are malformed."""
    cdef Span rest, key, value
    cdef int64_t length, number
    cdef const uint8_t* equals
    while records.n and records.p[0]:
        rest = records
        length = take_decimal(&rest, ord(" "))
        if length <= rest.p - records.p or <uint64_t>length > records.n or records.p[length - 1] != b"\n":
            return 0
        rest.n = records.p + length - 1 - rest.p
        records = span_after(records, length)
        equals = <const uint8_t*>memchr(rest.p, ord("="), rest.n)
        if equals == NULL:
            return 0
        key = span_at(rest.p, equals - rest.p)
        value = span_after(rest, key.n + 1)
        number = 0
        if span_is(key, "path"):
            found.name = tar_string(value.p, value.n)
        elif span_is(key, "linkpath"):
            found.link = tar_string(value.p, value.n)
        elif span_is(key, "size"):
            if value.n:
                number = found.size = take_decimal(&value, -1)
        elif span_is(key, "GNU.sparse.name"):
            found.sparse_name = tar_string(value.p, value.n)
        elif span_is(key, "GNU.sparse.size") or span_is(key, "GNU.sparse.realsize"):
            number = found.real_size = take_decimal(&value, -1)
        elif span_is(key, "GNU.sparse.major"):
            found.map_in_data = span_is(value, "1")
        elif sparse_map != NULL and (
            span_is(key, "GNU.sparse.map")
            or span_is(key, "GNU.sparse.offset")
            or span_is(key, "GNU.sparse.numbytes")
        ):
            while value.n and number >= 0:
                number = take_decimal(&value, ord(","))
                vec_append64(sparse_map, number)
        if number < 0:
            return 0
    return 1


cdef int gnu_sparse_numbers(const uint8_t* p, size_t pairs, Vec* sparse_map) except -1 nogil:
    cdef size_t i
    if sparse_map != NULL:
        for i in range(2 * pairs):
            vec_append64(sparse_map, tar_number(p + 12 * i, 12))
    return 0


cdef inline void overrides_clear(Overrides* found) noexcept nogil:
    found.name = found.link = found.sparse_name = span_at(NULL, 0)
    found.size = found.real_size = -1
    found.map_in_data = False


cdef int tar_entry(Span data, Entry* entry, Vec* sparse_map) except -1 nogil:
    """Parse the entry that starts `data`, and return a TarState.

    `entry.global_name` and `global_link` come in as earlier global pax headers left them. Unless it is NULL,
    `sparse_map` collects the offsets and sizes that the headers give.
    """
    cdef Overrides own, shared
    cdef size_t at = 0
    cdef const uint8_t* block
    cdef uint64_t size
    cdef uint8_t flag
    cdef TarState state
    cdef bint only_global = True
    overrides_clear(&own)
    while True:
        entry.header_size = at + TAR_BLOCK
        if entry.header_size > data.n:
            return TAR_CUT
        block = data.p + at
        state = tar_block_state(block)
        if state != TAR_ENTRY:
            return TAR_BAD_HEADER if state == TAR_ZEROS and not only_global else state
        flag = block[156]
        size = tar_number(block + 124, 12)
        at += TAR_BLOCK
        if flag not in b"LKxXg":
            break
        if not range_inside(at, size, TAR_MAX_HEADERS):
            return TAR_LONG_HEADERS
        entry.header_size = at + tar_padded(size) + TAR_BLOCK
        if entry.header_size > data.n:
            return TAR_CUT
        only_global = only_global and flag == b"g"
        if flag == b"L":
            own.name = tar_string(data.p + at, size)
        elif flag == b"K":
            own.link = tar_string(data.p + at, size)
        elif flag == b"g":
            overrides_clear(&shared)
            if not pax_parse(span_at(data.p + at, size), &shared, NULL):
                return TAR_BAD_PAX
            if shared.name.p != NULL:
                entry.global_name = shared.name
            if shared.link.p != NULL:
                entry.global_link = shared.link
        elif not pax_parse(span_at(data.p + at, size), &own, sparse_map):
            return TAR_BAD_PAX
        at += tar_padded(size)

    if flag == b"S":
        own.real_size = tar_number(block + 483, 12)
        if own.real_size < 0:
            return TAR_BAD_HEADER
        gnu_sparse_numbers(block + 386, 4, sparse_map)
        while block[482] if data.p + at == block + TAR_BLOCK else data.p[at - 8]:
            entry.header_size = at + TAR_BLOCK
            if at > TAR_MAX_HEADERS:
                return TAR_LONG_HEADERS
            if entry.header_size > data.n:
                return TAR_CUT
            gnu_sparse_numbers(data.p + at, 21, sparse_map)
            at += TAR_BLOCK
    entry.header_size = at
    return tar_describe(block, size, &own, entry)


cdef TarState tar_describe(const uint8_t* block, uint64_t size, Overrides* own, Entry* entry) noexcept nogil:
    cdef uint8_t flag = block[156]
    entry.prefix = span_at(block, 0)
    if own.sparse_name.p != NULL:
        entry.name = own.sparse_name
    elif own.name.p != NULL:
        entry.name = own.name
    elif entry.global_name.p != NULL:
        entry.name = entry.global_name
    else:
        entry.name = tar_string(block, 100)
        if memcmp(block + 257, b"ustar ", 6) != 0 and flag != b"S":  # GNU keeps other things there.
            entry.prefix = tar_string(block + 345, 155)
    if own.link.p != NULL:
        entry.link = own.link
    else:
        entry.link = tar_string(block + 157, 100) if entry.global_link.p == NULL else entry.global_link
    if entry.name.n > TAR_MAX_NAME or entry.link.n > TAR_MAX_NAME:
        return TAR_LONG_NAME

    entry.size = entry.stored = size if own.size < 0 else <uint64_t>own.size
    entry.map_in_data = own.map_in_data
    if flag == b"5" or (flag == 0 and entry.name.n and entry.name.p[entry.name.n - 1] == b"/"):
        entry.kind = ENTRY_DIRECTORY
    elif flag == 0 or flag in b"07S":
        entry.kind = ENTRY_FILE if own.real_size < 0 else ENTRY_SPARSE
        entry.size = entry.stored if own.real_size < 0 else <uint64_t>own.real_size
    else:
        entry.kind = ENTRY_HARDLINK if flag == b"1" else ENTRY_SYMLINK if flag == b"2" else ENTRY_OTHER
    if entry.kind == ENTRY_DIRECTORY or flag in b"12346":
        entry.size = entry.stored = 0
    return TAR_ENTRY


def expand_sparse(entry_bytes, uint64_t limit):
    """Rebuild a sparse member's content from its headers and data. Raises ValueError if they disagree."""
    cdef Borrowed held = borrow(entry_bytes)
    cdef Buffer numbers = Buffer()
    cdef Entry entry
    cdef Span data, text
    cdef int64_t count
    cdef uint64_t i, offset, size
    entry.global_name = entry.global_link = span_at(NULL, 0)
    if tar_entry(held.span, &entry, &numbers.vec) != TAR_ENTRY or entry.kind != ENTRY_SPARSE:
        raise ValueError("the sparse member's headers are damaged")
    if entry.size > limit:
        raise ValueError(f"the sparse member expands to {entry.size} bytes, above the limit of 4 GiB")
    span_within(held.span, entry.header_size, entry.stored, &data)
    if entry.map_in_data:
        text = data
        count = take_decimal(&text, ord("\n"))
        if count < 0 or <uint64_t>count > text.n // 4 + 1:
            raise ValueError("the sparse member's map is damaged")
        for _ in range(2 * <uint64_t>count):
            vec_append64(&numbers.vec, take_decimal(&text, ord("\n")))
        data = span_after(data, min(<size_t>tar_padded(data.n - text.n), data.n))
    if numbers.vec.n % 16:
        raise ValueError("the sparse member's map is damaged")
    cdef bytes content = PyBytes_FromStringAndSize(NULL, entry.size)
    memset(PyBytes_AS_STRING(content), 0, entry.size)
    for i in range(numbers.vec.n // 16):
        offset, size = load64(numbers.vec.p + 16 * i), load64(numbers.vec.p + 16 * i + 8)
        if not range_inside(offset, size, entry.size) or not span_take(&data, size, &text):
            raise ValueError("the sparse member's map is damaged")
        memcpy(PyBytes_AS_STRING(content) + offset, text.p, size)
    return content


def tar_block_kind(data):
    """Classify the first 512 bytes: an "entry" header, "zeros", a "bad header", or "cut" if fewer."""
    cdef Borrowed held = borrow(data)
    return TAR_STATES[<int>(TAR_CUT if held.span.n < TAR_BLOCK else tar_block_state(held.span.p))]


def tar_claimed_size(data):
    """Return the padded size in a header that may be damaged, or -1."""
    cdef Borrowed held = borrow(data)
    cdef int64_t size = -1 if held.span.n < TAR_BLOCK else tar_number(held.span.p + 124, 12)
    return size if size < 0 else <int64_t>tar_padded(size)
