# Parses a batch of records into columns, without the GIL.

cdef enum Problem:
    PROBLEM_NONE
    PROBLEM_MALFORMED
    PROBLEM_MISSING
    PROBLEM_KIND
    PROBLEM_COUNT
    PROBLEM_OTHER_MAP

cdef enum:
    RECORDS_AHEAD = 16

PROBLEMS = (None, "malformed", "missing", "kind", "count", "other map")

# A name that is looked for in one of a record's two maps.
ctypedef struct Name:
    Span text
    uint64_t head
    uint64_t tail
    uint32_t map

# What a column takes from a record.
ctypedef struct Plan:
    size_t name
    size_t other_name       # The same name in the other map, for a strict parser.
    Kind kind
    int64_t count           # Of values in the feature, or in each step of a feature list. -1 for any.
    bint required
    bint has_default
    bint kindless_is_missing
    Span default            # In the column's own form: numbers, or Spans.

# A column's values (int64, float32 or Span); where each feature's end, unless their count is fixed; and for
# a feature list, where each record's steps end.
ctypedef struct Output:
    Vec values
    Vec ends
    Vec step_ends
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
    """Two words that, with the length, tell apart any names of up to 16 bytes."""
    if text.n >= 8:
        head[0], tail[0] = load64(text.p), load64(text.p + text.n - 8)
    elif text.n >= 4:
        head[0], tail[0] = load32(text.p), load32(text.p + text.n - 4)
    elif text.n:
        head[0], tail[0] = text.p[0] | text.p[text.n // 2] << 8, text.p[text.n - 1]
    else:
        head[0], tail[0] = 0, 0


cdef inline uint64_t name_home(uint64_t head, uint64_t tail, uint64_t mask) noexcept nogil:
    return mul_fold(head ^ 0x243F6A8885A308D3ULL, tail ^ 0x9E3779B97F4A7C15ULL) >> 16 & mask


cdef inline bint take_usual(const Plan* plan, Output* out, Span run) noexcept nogil:
    """Add a run to a column of a fixed count, if it has that count and the column has room."""
    if out.values.p == NULL:
        return False
    cdef uint8_t* to = out.values.p + out.values.n
    cdef size_t size
    if out.values.capacity - out.values.n < (run.n if plan.kind == KIND_FLOAT else sizeof(Span)):
        return False
    if plan.kind == KIND_FLOAT:
        if run.n % 4 or <int64_t>(run.n // 4) != plan.count:
            return False
        copy_short(to, run)
        size = run.n
    elif plan.count != 1:
        return False
    elif plan.kind == KIND_BYTES:
        (<Span*>to)[0] = run
        size = sizeof(Span)
    elif wire_varint(&run, <uint64_t*>to) and run.n == 0:
        size = 8
    else:
        return False
    out.values.n += size
    out.count += plan.count
    return True


cdef inline int take_feature(
    const Plan* plan, Output* out, Pieces* feature, bint is_step, Failure* failure
) except -1 nogil:
    """Add one feature, or with NULL its absence, to a column. Returns a Problem."""
    cdef Values values
    cdef int64_t count = 0
    cdef Span run
    values.kind = KIND_NONE
    if feature != NULL and single_run(feature, plan.kind, &run):
        count = append_run(&out.values, plan.kind, run)
    elif feature != NULL and not values_open(&values, feature[0]):
        return PROBLEM_MALFORMED
    elif values.kind == plan.kind:
        count = append_values(&out.values, &values)
    elif values.kind != KIND_NONE:
        failure.kind = values.kind
        return PROBLEM_KIND
    elif feature == NULL or plan.kindless_is_missing:
        if plan.has_default:
            vec_append(&out.values, plan.default)
            count = plan.count
        elif plan.required:
            return PROBLEM_MISSING
    elif plan.count > 0 and not is_step:
        return PROBLEM_KIND
    if count < 0:
        return PROBLEM_MALFORMED
    out.count += count
    if plan.count < 0:
        vec_append64(&out.ends, out.count)
    elif count != plan.count:
        failure.count = count
        return PROBLEM_COUNT
    return PROBLEM_NONE


cdef int take_steps(const Plan* plan, Output* out, Pieces* steps, Failure* failure) except -1 nogil:
    cdef Span body
    cdef Pieces rest, feature
    cdef Step step = DONE
    cdef int problem
    if steps == NULL and plan.required:
        return PROBLEM_MISSING
    if steps != NULL:
        rest = steps[0]
        step = pieces_find(&rest, TAG_1, &body)
    while step == FOUND:
        failure.step += 1
        feature = pieces_of(body)
        problem = take_feature(plan, out, &feature, True, failure)
        if problem:
            return problem
        out.steps += 1
        step = pieces_find(&rest, TAG_1, &body)
    vec_append64(&out.step_ends, out.steps)
    failure.step = -1
    return PROBLEM_MALFORMED if step == MALFORMED else PROBLEM_NONE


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

    def take(self, size_t column, str bytes_as not None):
        """(values, offsets, step offsets). The offsets are None where the plan has no need of them.

        Bytes are an object array of "bytes" or of "views", or for "binary" a pair (offsets, data).
        """
        if column >= self.width or self.stop.problem != PROBLEM_NONE:
            raise ValueError("there is no such column")
        cdef Output* out = &self.outputs[column]
        cdef Kind kind = self.parser.plans[column].kind
        cdef Block block = steal(&out.values)
        cdef const Span* spans = <const Span*>block.vec.p
        cdef size_t count = block.vec.n // sizeof(Span)
        if kind != KIND_BYTES:
            values = block.array(INT64 if kind == KIND_INT64 else FLOAT32)
        elif bytes_as == "binary":
            values = spans_to_binary(spans, count)
        else:
            values = spans_to_objects(spans, count, self.batch.held if bytes_as == "views" else None)
        return (
            values,
            steal(&out.ends).array(INT64) if out.ends.n else None,
            steal(&out.step_ends).array(INT64) if out.step_ends.n else None,
        )


@cython.final
cdef class Parser:
    """Each column is (name, in the feature lists, kind, count or -1, required, default, kindless is missing).

    A default is None, the numbers' bytes, or a tuple of bytes. A parser never changes, so threads share it.
    A `strict` one fails, instead of finding a name absent, if the name is in the record's other map or the
    record is another kind of message.
    """

    cdef Plan* plans
    cdef Name* names
    cdef uint32_t* table    # Name number + 1, or 0.
    cdef uint64_t mask
    cdef size_t width, name_count
    cdef bint has_lists, strict
    cdef list kept

    def __cinit__(self, list columns not None, bint strict=False):
        cdef Plan* plan
        cdef Block spans
        cdef uint32_t map
        cdef bytes name, value
        cdef size_t most_names = len(columns) * (2 if strict else 1)
        self.strict = strict
        self.mask = (<uint64_t>8 << int(most_names).bit_length()) - 1
        self.plans = <Plan*>allocate_zeros(len(columns), sizeof(Plan))
        self.names = <Name*>allocate_zeros(most_names, sizeof(Name))
        self.table = <uint32_t*>allocate_zeros(self.mask + 1, sizeof(uint32_t))
        self.kept = []
        for name, in_lists, kind, count, required, default, kindless_is_missing in columns:
            plan = &self.plans[self.width]
            self.width += 1
            self.kept.append((name, default))
            self.has_lists |= bool(in_lists)
            map = MAP_FEATURE_LISTS if in_lists else MAP_FEATURES
            plan.name = self.enter(span_of_bytes(<bytes?>name), map)
            if strict:
                map = MAP_FEATURES if in_lists else MAP_FEATURE_LISTS
                plan.other_name = self.enter(span_of_bytes(name), map)
            plan.kind = kind_named(kind)
            plan.count = count
            plan.required = required
            plan.kindless_is_missing = kindless_is_missing
            plan.has_default = default is not None
            if default is None:
                continue
            if plan.kind == KIND_BYTES:
                spans = Block()
                self.kept.append(spans)
                for value in <tuple?>default:
                    (<Span*>vec_extend(&spans.vec, sizeof(Span)))[0] = span_of_bytes(<bytes?>value)
                plan.default = span_of_vec(&spans.vec)
            else:
                plan.default = span_of_bytes(<bytes?>default)
            if plan.default.n != count * item_size(plan.kind):
                raise ValueError("a default has the wrong size")

    def __dealloc__(self):
        free(self.plans)
        free(self.names)
        free(self.table)

    cdef inline uint32_t* slot(self, Span text, uint32_t map) noexcept nogil:
        cdef uint64_t head, tail, at
        cdef Name* name
        name_ends(text, &head, &tail)
        at = name_home(head, tail if text.n <= 16 else key_hash(text), self.mask)
        while self.table[at]:
            name = &self.names[self.table[at] - 1]
            if name.head == head and name.tail == tail and name.text.n == text.n and name.map == map:
                if text.n <= 16 or span_equal(name.text, text):
                    break
            at = (at + 1) & self.mask
        return &self.table[at]

    cdef size_t enter(self, Span text, uint32_t map) noexcept:
        cdef uint32_t* slot = self.slot(text, map)
        cdef Name* name = &self.names[self.name_count]
        if slot[0] == 0:
            name.text, name.map = text, map
            name_ends(text, &name.head, &name.tail)
            self.name_count += 1
            slot[0] = <uint32_t>self.name_count
        return slot[0] - 1

    cdef size_t sight_usual(self, Span record, Layout* layouts, Sighting* seen, size_t mark) noexcept nogil:
        """`sight` for an Example as writers in use store it. Returns its count of entries.

        After 0, `sight` must see the whole record.
        """
        cdef Span entries, text
        cdef Layout* layout
        cdef Sighting* found
        cdef size_t place = 0
        if record.n == 0 or wire_expect(record, MAP_FEATURES, &entries) != record.n:
            return 0
        while entries.n:
            layout = &layouts[min(place, <size_t>REMEMBERED_ENTRIES - 1)]
            if not layout_fits(layout, entries):
                if not layout_learn(layout, entries, &text):
                    return 0
                layout.name = self.slot(text, MAP_FEATURES)[0]
            if layout.name:
                found = &seen[layout.name - 1]
                found.value = pieces_of(span_at(entries.p + layout.feature, layout.size - layout.feature))
                found.run = span_at(entries.p + layout.head.n, layout.size - layout.head.n)
                found.kind, found.record = layout.kind, mark
            entries = span_after(entries, layout.size)
            place += 1
        return place

    cdef bint sight(self, Span record, uint32_t map, Sighting* seen, size_t mark) noexcept nogil:
        """Note where the wanted names are in one of a record's maps. False if it is malformed."""
        cdef Pieces entries = pieces_in(record, map), value
        cdef Span text
        cdef Step step
        cdef uint32_t number
        while True:
            step = entry_next(&entries, &text, &value)
            if step != FOUND:
                return step == DONE
            number = self.slot(text, map)[0]
            if number:
                seen[number - 1].value = value
                seen[number - 1].kind = KIND_NONE
                seen[number - 1].record = mark

    cdef inline int parse_record(
        self, Span record, Output* outputs, Layout* layouts, Shape* shape, Sighting* seen, Failure* at
    ) except -1 nogil:
        cdef size_t entries, mark = at.record + 1
        cdef uintptr_t shift = <uintptr_t>record.p - <uintptr_t>shape.model.p
        if shape_fits(shape, record):
            return self.take_columns(shape.seen, shape.mark, shift, outputs, at)
        entries = self.sight_usual(record, layouts, seen, mark)
        if not entries:
            if not self.sight(record, MAP_FEATURES, seen, mark) or (self.strict and is_other_message(record)):
                return PROBLEM_MALFORMED
            if self.has_lists or self.strict:
                if not self.sight(record, MAP_FEATURE_LISTS, seen, mark) and self.has_lists:
                    return PROBLEM_MALFORMED
        # Where sizes vary, learning would only cost time.
        if shape.missed == record.n and shape_learn(shape, record, layouts, entries):
            memcpy(shape.seen, seen, self.name_count * sizeof(Sighting))
            shape.mark = mark
        shape.missed = record.n
        return self.take_columns(seen, mark, 0, outputs, at)

    cdef inline int take_columns(
        self, const Sighting* seen, size_t mark, uintptr_t shift, Output* outputs, Failure* at
    ) except -1 nogil:
        """Take the features that lie `shift` bytes from where they were seen."""
        cdef size_t column
        cdef const Plan* plan
        cdef const Sighting* found
        cdef Span run
        cdef Pieces moved
        cdef Pieces* value
        cdef int problem
        for column in range(self.width):
            plan = &self.plans[column]
            found, value = &seen[plan.name], NULL
            if found.record == mark:
                run = span_moved(found.run, shift)
                if found.kind == plan.kind and take_usual(plan, &outputs[column], run):
                    continue
                moved, value = found.value, &moved
                moved.outer, moved.piece = span_moved(moved.outer, shift), span_moved(moved.piece, shift)
            elif self.strict and seen[plan.other_name].record == mark:
                at.column = column
                return PROBLEM_OTHER_MAP
            if self.has_lists and self.names[plan.name].map == MAP_FEATURE_LISTS:
                problem = take_steps(plan, &outputs[column], value, at)
            else:
                problem = take_feature(plan, &outputs[column], value, False, at)
            if problem:
                at.column = column
                return problem
        return PROBLEM_NONE

    cdef int run(self, Parsed parsed, Sighting* seen) except -1 nogil:
        cdef size_t i, count = parsed.batch.count
        cdef Output* out
        cdef Span record
        cdef Layout layouts[REMEMBERED_ENTRIES]
        cdef Shape shapes[REMEMBERED_SHAPES]
        for i in range(<size_t>REMEMBERED_SHAPES):
            shapes[i].model, shapes[i].missed = span_at(NULL, 0), 0
            shapes[i].seen = seen + (i + 1) * self.name_count
        for i in range(<size_t>REMEMBERED_ENTRIES):
            layouts[i].size = layouts[i].head.n = 0
        for i in range(self.width):
            out = &parsed.outputs[i]
            if self.plans[i].count < 0:
                vec_append64(&out.ends, 0)
            if self.names[self.plans[i].name].map == MAP_FEATURE_LISTS:
                vec_append64(&out.step_ends, 0)
            elif 0 < self.plans[i].count <= <int64_t>(parsed.batch.size // (count or 1)):
                vec_grow(&out.values, count * self.plans[i].count * item_size(self.plans[i].kind))
        memset(seen, 0, self.name_count * sizeof(Sighting))
        parsed.stop.step = -1
        for i in range(count):
            if i + RECORDS_AHEAD < count:
                prefetch_span(parsed.batch.record(i + RECORDS_AHEAD), 256)
            record, parsed.stop.record = parsed.batch.record(i), i
            parsed.stop.problem = <Problem>self.parse_record(
                record, parsed.outputs, layouts, &shapes[record.n % REMEMBERED_SHAPES], seen, &parsed.stop
            )
            if parsed.stop.problem:
                break
        return 0

    def parse(self, list batches not None):
        """A Parsed for each Batch."""
        cdef Block scratch = Block(), pointers = Block()
        cdef size_t sightings = (1 + REMEMBERED_SHAPES) * self.name_count
        cdef Sighting* seen = <Sighting*>vec_extend(&scratch.vec, sightings * sizeof(Sighting))
        cdef Parsed parsed
        cdef size_t i, size = 0
        cdef list results = []
        for batch in batches:
            parsed = Parsed.__new__(Parsed)
            parsed.parser, parsed.batch = self, <Batch?>batch
            parsed.outputs = <Output*>allocate_zeros(self.width, sizeof(Output))
            parsed.width = self.width
            size += parsed.batch.size
            results.append(parsed)
            (<PyObject**>vec_extend(&pointers.vec, sizeof(PyObject*)))[0] = <PyObject*>parsed
        if size < WORTH_RELEASING // 8:
            for parsed in results:
                self.run(parsed, seen)
            return results
        with nogil:
            for i in range(pointers.vec.n // sizeof(PyObject*)):
                self.run(<Parsed>(<PyObject**>pointers.vec.p)[i], seen)
        return results
