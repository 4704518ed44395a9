"""Each format's `Table`."""

from tfd._formats import TAR, TFRECORD, Format
from tfd._index.config import IndexConfig
from tfd._read.table import Access, Table
from tfd._read.tables.tar import TarTable
from tfd._read.tables.tfrecord import RecordTable

__all__ = ["RecordTable", "TarTable", "open_table"]

_TABLES: dict[Format, type[Table]] = {TFRECORD: RecordTable, TAR: TarTable}


def open_table(config: IndexConfig, access: Access) -> Table:
    return _TABLES[config.format](config, access)
