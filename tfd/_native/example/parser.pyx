# Parses a batch of records into columns, without the GIL.

cdef enum Problem:
    PROBLEM_NONE
    PROBLEM_MALFORMED
    PROBLEM_MISSING
    PROBLEM_KIND
    PROBLEM_COUNT
    PROBLEM_OTHER_MAP

# Why a record's row is empty, where it does not hold an empty list. `Ragged.missing` has these numbers.
cdef enum Missing:
    MISSING_FEATURE = 1
    MISSING_KIND = 2

cdef enum:
    RECORDS_AHEAD = 16

PROBLEMS = (None, "malformed", "missing", "kind", "count", "other map")

# A name that is looked for in one of a record's two maps.
ctypedef struct Name:
    Span text
    uint64_t head
    uint64_t tail
    uint32_t map

# Which feature a column reads, and what it requires of it.
ctypedef struct ColumnSpec:
    size_t name
    size_t other_name       # The same name in the other map, for a strict parser.
    Kind kind
    int64_t count           # Of values in the feature, or in each step of a feature list. -1 for any.
    bint required
    bint has_default
    bint kindless_is_missing
    bint notes_absence
    Span default            # In the column's own form: numbers, or Spans.

# A column's values (int64, float32 or Span); where each feature's end, unless their count is fixed; and for
# a feature list, where each record's steps end.
ctypedef struct Output:
    Vec values
    Vec ends
    Vec step_ends
    Vec absent              # The numbers of the records that lack the feature, if the spec notes them.
    Vec missing             # A Missing or 0 for each record, up to the last that has one.
    uint64_t count
    uint64_t steps

ctypedef struct Failure:
    Problem problem
    size_t record
    size_t column
    int64_t step
    Kind kind
    int64_t count


cdef inline size_t item_size(Kind kind) noexcept nogil:
    return sizeof(Span) if kind == KIND_BYTES else 4 if kind == KIND_FLOAT else 8


cdef inline void name_ends(Span text, uint64_t* head, uint64_t* tail) noexcept nogil:
    """Load two words that, with the length, distinguish any names of up to 16 bytes."""
    if text.n >= 8:
        head[0], tail[0] = load64(text.p), load64(text.p + text.n - 8)
    elif text.n >= 4:
        head[0], tail[0] = load32(text.p), load32(text.p + text.n - 4)
    elif text.n:
        head[0], tail[0] = text.p[0] | text.p[text.n // 2] << 8, text.p[text.n - 1]
    else:
        head[0], tail[0] = 0, 0


cdef inline uint64_t name_bucket(uint64_t head, uint64_t tail, uint64_t mask) noexcept nogil:
    return mul_fold(head ^ 0x243F6A8885A308D3ULL, tail ^ 0x9E3779B97F4A7C15ULL) >> 16 & mask


cdef inline bint append_fixed(const ColumnSpec* spec, Output* out, Span run) noexcept nogil:
    """Add a run to a column of a fixed count, if it has that count and the column has the capacity."""
    if out.values.p == NULL:
        return False
    cdef uint8_t* to = out.values.p + out.values.n
    cdef size_t size
    if out.values.capacity - out.values.n < (run.n if spec.kind == KIND_FLOAT else sizeof(Span)):
        return False
    if spec.kind == KIND_FLOAT:
        if run.n % 4 or <int64_t>(run.n // 4) != spec.count:
            return False
        copy_short(to, run)
        size = run.n
    elif spec.count != 1:
        return False
    elif spec.kind == KIND_BYTES:
        (<Span*>to)[0] = run
        size = sizeof(Span)
    elif wire_varint(&run, <uint64_t*>to) and run.n == 0:
        size = 8
    else:
        return False
    out.values.n += size
    out.count += spec.count
    return True


cdef int note_missing(Output* out, size_t record, uint8_t missing) except -1 nogil:
    cdef size_t count = record + 1 - out.missing.n
    memset(vec_extend(&out.missing, count), 0, count)
    out.missing.p[record] = missing
    return 0


cdef inline int append_feature(
    const ColumnSpec* spec, Output* out, Pieces* feature, bint is_step, Failure* failure
) except -1 nogil:
    """Add one feature, or with NULL its absence, to a column. Returns a Problem."""
    cdef Values values
    cdef int64_t count = 0
    cdef Span run
    values.kind = KIND_NONE
    if feature != NULL and single_run(feature, spec.kind, &run):
        count = append_run(&out.values, spec.kind, run)
    elif feature != NULL and not values_open(&values, feature[0]):
        return PROBLEM_MALFORMED
    elif values.kind == spec.kind:
        count = append_values(&out.values, &values)
    elif values.kind != KIND_NONE:
        failure.kind = values.kind
        return PROBLEM_KIND
    elif feature == NULL or spec.kindless_is_missing:
        if spec.notes_absence and (feature == NULL or spec.has_default):
            vec_append64(&out.absent, failure.record)
        if spec.count < 0 and not is_step:
            note_missing(out, failure.record, MISSING_FEATURE if feature == NULL else MISSING_KIND)
        if spec.has_default:
            vec_append(&out.values, spec.default)
            count = spec.count
        elif spec.required:
            return PROBLEM_MISSING
    elif spec.count > 0 and not is_step:
        return PROBLEM_KIND
    if count < 0:
        return PROBLEM_MALFORMED
    out.count += count
    if spec.count < 0:
        vec_append64(&out.ends, out.count)
    elif count != spec.count:
        failure.count = count
        return PROBLEM_COUNT
    return PROBLEM_NONE


cdef int append_steps(const ColumnSpec* spec, Output* out, Pieces* steps, Failure* failure) except -1 nogil:
    cdef Span body
    cdef Pieces rest, feature
    cdef Status status = DONE
    cdef int problem
    if steps == NULL and spec.required:
        return PROBLEM_MISSING
    if steps != NULL:
        rest = steps[0]
        status = pieces_find(&rest, TAG_1, &body)
    else:
        note_missing(out, failure.record, MISSING_FEATURE)
        if spec.notes_absence:
            vec_append64(&out.absent, failure.record)
    while status == FOUND:
        failure.step += 1
        feature = pieces_of(body)
        problem = append_feature(spec, out, &feature, True, failure)
        if problem:
            return problem
        out.steps += 1
        status = pieces_find(&rest, TAG_1, &body)
    vec_append64(&out.step_ends, out.steps)
    failure.step = -1
    return PROBLEM_MALFORMED if status == MALFORMED else PROBLEM_NONE


@cython.final
cdef class Parsed:
    """The columns of one batch, each to be taken once; or the `failure` that stopped it."""

    cdef Parser parser
    cdef Batch batch
    cdef Output* outputs
    cdef size_t width
    cdef Failure stop

    def __dealloc__(self):
        cdef size_t i
        for i in range(self.width):
            free(self.outputs[i].values.p)
            free(self.outputs[i].ends.p)
            free(self.outputs[i].step_ends.p)
            free(self.outputs[i].absent.p)
            free(self.outputs[i].missing.p)
        free(self.outputs)

    @property
    def count(self):
        return self.batch.count

    @property
    def failure(self):
        """None, or (problem, record, column, step or -1, the kind found, the count found)."""
        if self.stop.problem == PROBLEM_NONE:
            return None
        cdef Failure* f = &self.stop
        return PROBLEMS[<int>f.problem], f.record, f.column, f.step, KIND_NAMES[<int>f.kind], f.count

    def take_absent(self, size_t column):
        """Return the numbers of the records that lack a column's feature, or None if none were noted."""
        if column >= self.width:
            raise ValueError("there is no such column")
        cdef Vec* absent = &self.outputs[column].absent
        return take_buffer(absent).array(INT64) if absent.n else None

    cpdef take_missing(self, size_t column):
        """Return a column's `Ragged.missing`."""
        if column >= self.width:
            raise ValueError("there is no such column")
        cdef Output* out = &self.outputs[column]
        if not out.missing.n:
            return None
        if out.missing.n < <size_t>self.batch.count:
            note_missing(out, self.batch.count - 1, 0)
        return take_buffer(&out.missing).array(np.uint8)

    def take(self, size_t column, str bytes_as not None):
        """Return a column's (values, offsets, step offsets). Offsets that it does not need are None.

        Bytes are an object array of "bytes" or of "views", for "binary" a pair (offsets, data), or a "batch".
        """
        if column >= self.width or self.stop.problem != PROBLEM_NONE:
            raise ValueError("there is no such column")
        cdef Output* out = &self.outputs[column]
        cdef Kind kind = self.parser.specs[column].kind
        cdef Buffer buffer = take_buffer(&out.values)
        cdef const Span* spans = <const Span*>buffer.vec.p
        cdef size_t count = buffer.vec.n // sizeof(Span)
        if kind != KIND_BYTES:
            values = buffer.array(INT64 if kind == KIND_INT64 else FLOAT32)
        elif bytes_as == "binary":
            values = spans_to_binary(spans, count)
        elif bytes_as == "batch":
            values = batch_of_spans(buffer, self)
        else:
            values = spans_to_objects(spans, count, self.batch.held if bytes_as == "views" else None)
        return (
            values,
            take_buffer(&out.ends).array(INT64) if out.ends.n else None,
            take_buffer(&out.step_ends).array(INT64) if out.step_ends.n else None,
        )


@cython.final
cdef class Parser:
    """Each column is (name, in the feature lists, kind, count or -1, required, default, kindless is missing).

    A default is None, the numbers' bytes, or a tuple of bytes. A parser never changes, so threads share it.
    A `strict` one fails, instead of finding a name absent, if the name is in the record's other map or the
    record is another kind of message. `notes_absence` is for `Parsed.take_absent`.
    """

    cdef ColumnSpec* specs
    cdef Name* names
    cdef uint32_t* table    # Name number + 1, or 0.
    cdef uint64_t mask
    cdef size_t width, name_count
    cdef bint has_lists, strict
    cdef list kept

    def __cinit__(self, list columns not None, bint strict=False, bint notes_absence=False):
        cdef ColumnSpec* spec
        cdef Buffer spans
        cdef uint32_t map
        cdef bytes name, value
        cdef size_t most_names = len(columns) * (2 if strict else 1)
        self.strict = strict
        self.mask = (<uint64_t>8 << int(most_names).bit_length()) - 1
        self.specs = <ColumnSpec*>allocate_zeros(len(columns), sizeof(ColumnSpec))
        self.names = <Name*>allocate_zeros(most_names, sizeof(Name))
        self.table = <uint32_t*>allocate_zeros(self.mask + 1, sizeof(uint32_t))
        self.kept = []
        for name, in_lists, kind, count, required, default, kindless_is_missing in columns:
            spec = &self.specs[self.width]
            self.width += 1
            self.kept.append((name, default))
            self.has_lists |= bool(in_lists)
            map = MAP_FEATURE_LISTS if in_lists else MAP_FEATURES
            spec.name = self.add_name(span_of_bytes(<bytes?>name), map)
            if strict:
                map = MAP_FEATURES if in_lists else MAP_FEATURE_LISTS
                spec.other_name = self.add_name(span_of_bytes(name), map)
            spec.kind = kind_named(kind)
            spec.count = count
            spec.required = required
            spec.notes_absence = notes_absence
            spec.kindless_is_missing = kindless_is_missing
            spec.has_default = default is not None
            if default is None:
                continue
            if spec.kind == KIND_BYTES:
                spans = Buffer()
                self.kept.append(spans)
                for value in <tuple?>default:
                    (<Span*>vec_extend(&spans.vec, sizeof(Span)))[0] = span_of_bytes(<bytes?>value)
                spec.default = span_of_vec(&spans.vec)
            else:
                spec.default = span_of_bytes(<bytes?>default)
            if spec.default.n != count * item_size(spec.kind):
                raise ValueError("a default has the wrong size")

    def __dealloc__(self):
        free(self.specs)
        free(self.names)
        free(self.table)

    cdef inline uint32_t* slot(self, Span text, uint32_t map) noexcept nogil:
        cdef uint64_t head, tail, at
        cdef Name* name
        name_ends(text, &head, &tail)
        at = name_bucket(head, tail if text.n <= 16 else key_hash(text), self.mask)
        while self.table[at]:
            name = &self.names[self.table[at] - 1]
            if name.head == head and name.tail == tail and name.text.n == text.n and name.map == map:
                if text.n <= 16 or span_equal(name.text, text):
                    break
            at = (at + 1) & self.mask
        return &self.table[at]

    cdef size_t add_name(self, Span text, uint32_t map) noexcept:
        cdef uint32_t* slot = self.slot(text, map)
        cdef Name* name = &self.names[self.name_count]
        if slot[0] == 0:
            name.text, name.map = text, map
            name_ends(text, &name.head, &name.tail)
            self.name_count += 1
            slot[0] = <uint32_t>self.name_count
        return slot[0] - 1

    cdef size_t match_cached(
        self, Span record, Layout* layouts, Match* matches, size_t serial
    ) noexcept nogil:
        """Do `match_all` for an Example in the usual encoding, by cached layouts. Returns its entry count.

        After 0, `match_all` must be run on the whole record.
        """
        cdef Span entries, text
        cdef Layout* layout
        cdef Match* found
        cdef size_t position = 0
        if record.n == 0 or wire_expect(record, MAP_FEATURES, &entries) != record.n:
            return 0
        while entries.n:
            layout = &layouts[min(position, <size_t>CACHED_ENTRIES - 1)]
            if not layout_fits(layout, entries):
                if not layout_build(layout, entries, &text):
                    return 0
                layout.name = self.slot(text, MAP_FEATURES)[0]
            if layout.name:
                found = &matches[layout.name - 1]
                found.value = pieces_of(span_at(entries.p + layout.feature, layout.size - layout.feature))
                found.run = span_at(entries.p + layout.head.n, layout.size - layout.head.n)
                found.kind, found.record = layout.kind, serial
            entries = span_after(entries, layout.size)
            position += 1
        return position

    cdef bint match_all(self, Span record, uint32_t map, Match* matches, size_t serial) noexcept nogil:
        """Record where the wanted names are in one of a record's maps. False if it is malformed."""
        cdef Pieces entries = pieces_in(record, map), value
        cdef Span text
        cdef Status status
        cdef uint32_t number
        while True:
            status = entry_next(&entries, &text, &value)
            if status != FOUND:
                return status == DONE
            number = self.slot(text, map)[0]
            if number:
                matches[number - 1].value = value
                matches[number - 1].kind = KIND_NONE
                matches[number - 1].record = serial

    cdef inline int parse_record(
        self, Span record, Output* outputs, Layout* layouts, Template* template, Match* matches, Failure* at
    ) except -1 nogil:
        cdef size_t entries, serial = at.record + 1
        cdef uintptr_t shift = <uintptr_t>record.p - <uintptr_t>template.model.p
        if template_fits(template, record):
            return self.append_columns(template.matches, template.serial, shift, outputs, at)
        entries = self.match_cached(record, layouts, matches, serial)
        if not entries:
            if not self.match_all(record, MAP_FEATURES, matches, serial):
                return PROBLEM_MALFORMED
            if self.strict and is_other_message(record):
                return PROBLEM_MALFORMED
            if self.has_lists or self.strict:
                if not self.match_all(record, MAP_FEATURE_LISTS, matches, serial) and self.has_lists:
                    return PROBLEM_MALFORMED
        # Where sizes vary, caching a template would only cost time.
        if template.missed == record.n and template_build(template, record, layouts, entries):
            memcpy(template.matches, matches, self.name_count * sizeof(Match))
            template.serial = serial
        template.missed = record.n
        return self.append_columns(matches, serial, 0, outputs, at)

    cdef inline int append_columns(
        self, const Match* matches, size_t serial, uintptr_t shift, Output* outputs, Failure* at
    ) except -1 nogil:
        """Take the features that lie `shift` bytes from their matches."""
        cdef size_t column
        cdef const ColumnSpec* spec
        cdef const Match* found
        cdef Span run
        cdef Pieces moved
        cdef Pieces* value
        cdef int problem
        for column in range(self.width):
            spec = &self.specs[column]
            found, value = &matches[spec.name], NULL
            if found.record == serial:
                run = span_moved(found.run, shift)
                if found.kind == spec.kind and append_fixed(spec, &outputs[column], run):
                    continue
                moved, value = found.value, &moved
                moved.outer, moved.piece = span_moved(moved.outer, shift), span_moved(moved.piece, shift)
            elif self.strict and matches[spec.other_name].record == serial:
                at.column = column
                return PROBLEM_OTHER_MAP
            if self.has_lists and self.names[spec.name].map == MAP_FEATURE_LISTS:
                problem = append_steps(spec, &outputs[column], value, at)
            else:
                problem = append_feature(spec, &outputs[column], value, False, at)
            if problem:
                at.column = column
                return problem
        return PROBLEM_NONE

    cdef int run(self, Parsed parsed, Match* matches) except -1 nogil:
        cdef size_t i, count = parsed.batch.count
        cdef Output* out
        cdef Span record
        cdef Layout layouts[CACHED_ENTRIES]
        cdef Template templates[TEMPLATES]
        for i in range(<size_t>TEMPLATES):
            templates[i].model, templates[i].missed = span_at(NULL, 0), 0
            templates[i].matches = matches + (i + 1) * self.name_count
        for i in range(<size_t>CACHED_ENTRIES):
            layouts[i].size = layouts[i].head.n = 0
        for i in range(self.width):
            out = &parsed.outputs[i]
            if self.specs[i].count < 0:
                vec_append64(&out.ends, 0)
            if self.names[self.specs[i].name].map == MAP_FEATURE_LISTS:
                vec_append64(&out.step_ends, 0)
            elif 0 < self.specs[i].count <= <int64_t>(parsed.batch.size // (count or 1)):
                vec_grow(&out.values, count * self.specs[i].count * item_size(self.specs[i].kind))
        memset(matches, 0, self.name_count * sizeof(Match))
        parsed.stop.step = -1
        for i in range(count):
            if i + RECORDS_AHEAD < count:
                prefetch_span(parsed.batch.record(i + RECORDS_AHEAD), 256)
            record, parsed.stop.record = parsed.batch.record(i), i
            parsed.stop.problem = <Problem>self.parse_record(
                record, parsed.outputs, layouts, &templates[record.n % TEMPLATES], matches, &parsed.stop
            )
            if parsed.stop.problem:
                break
        return 0

    cpdef list parse(self, list batches):
        """Parse each Batch, and return a Parsed for each."""
        cdef Buffer scratch = Buffer(), pointers = Buffer()
        cdef size_t match_count = (1 + TEMPLATES) * self.name_count
        cdef Match* matches = <Match*>vec_extend(&scratch.vec, match_count * sizeof(Match))
        cdef Parsed parsed
        cdef size_t i, size = 0
        cdef list results = []
        for batch in <list?>batches:
            parsed = Parsed.__new__(Parsed)
            parsed.parser, parsed.batch = self, <Batch?>batch
            parsed.outputs = <Output*>allocate_zeros(self.width, sizeof(Output))
            parsed.width = self.width
            size += parsed.batch.size
            results.append(parsed)
            (<PyObject**>vec_extend(&pointers.vec, sizeof(PyObject*)))[0] = <PyObject*>parsed
        if size < NOGIL_BYTES // 8:
            for parsed in results:
                self.run(parsed, matches)
            return results
        with nogil:
            for i in range(pointers.vec.n // sizeof(PyObject*)):
                self.run(<Parsed>(<PyObject**>pointers.vec.p)[i], matches)
        return results
