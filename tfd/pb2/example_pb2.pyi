from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import Message

from tfd.pb2.feature_pb2 import FeatureLists, Features, _Fields

DESCRIPTOR: FileDescriptor

class Example(Message):
    def __init__(self, *, features: Features | _Fields | None = ...) -> None: ...
    @property
    def features(self) -> Features: ...

class SequenceExample(Message):
    def __init__(
        self,
        *,
        context: Features | _Fields | None = ...,
        feature_lists: FeatureLists | _Fields | None = ...,
    ) -> None: ...
    @property
    def context(self) -> Features: ...
    @property
    def feature_lists(self) -> FeatureLists: ...
