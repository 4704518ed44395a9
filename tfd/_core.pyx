# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: auto_pickle=False, autotestdict=False, freethreading_compatible=True
"""The kernel: everything that touches bytes. Its parts share one namespace, and none uses a later one."""

cimport cython
from cpython.buffer cimport (
    PyBUF_RECORDS_RO, PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_FillInfo, PyBuffer_IsContiguous,
    PyBuffer_Release, PyObject_GetBuffer,
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_EQ, Py_NE, PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_REFCNT, Py_XDECREF, PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.errno cimport EINTR, EMFILE, ENFILE, errno
from libc.math cimport INFINITY, fabsf, sqrt
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free, realloc
from libc.string cimport memchr, memcmp, memcpy, memmove, memset, strlen
from posix.fcntl cimport O_CLOEXEC, O_RDONLY
from posix.fcntl cimport open as c_open
from posix.mman cimport (
    MADV_RANDOM, MAP_ANONYMOUS, MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)
from posix.resource cimport RLIMIT_NOFILE, getrlimit, rlimit
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close as c_close
from posix.unistd cimport pread

import math
import numbers
import operator
import os
from copy import copy as shallow_copy

import numpy as np

include "_native/base/memory.pyx"
include "_native/base/checksum.pyx"
include "_native/base/keys.pyx"
include "_native/base/text.pyx"

include "_native/formats/inflate.pyx"
include "_native/formats/framing.pyx"
include "_native/formats/tar_header.pyx"
include "_native/formats/tar_scan.pyx"
include "_native/formats/tar_samples.pyx"

include "_native/example/wire.pyx"
include "_native/example/features.pyx"
include "_native/example/batch.pyx"
include "_native/example/layouts.pyx"
include "_native/example/parser.pyx"
include "_native/example/arrays.pyx"
include "_native/example/prepared.pyx"
include "_native/example/survey.pyx"

include "_native/encoding/draft.pyx"
include "_native/encoding/record.pyx"
include "_native/encoding/columns.pyx"
include "_native/encoding/frame_buffer.pyx"

include "_native/storage/index_map.pyx"
include "_native/storage/shards.pyx"
include "_native/storage/prefetched.pyx"
include "_native/storage/gather.pyx"
include "_native/storage/memory_file.pyx"

include "_native/lookup/key_table.pyx"
include "_native/lookup/reader.pyx"
include "_native/lookup/records.pyx"
include "_native/lookup/several.pyx"
include "_native/lookup/samples.pyx"
include "_native/lookup/steps.pyx"

include "_native/indexing/rows.pyx"
include "_native/indexing/slots.pyx"

include "_native/arrays/permutation.pyx"
include "_native/arrays/mixing.pyx"
include "_native/arrays/stream.pyx"
include "_native/arrays/pixels.pyx"
include "_native/arrays/mapping.pyx"
include "_native/arrays/packing.pyx"
