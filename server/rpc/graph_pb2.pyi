from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Description(_message.Message):
    __slots__ = ("fingerprint", "parts", "bulk_port")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    BULK_PORT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    parts: _containers.RepeatedScalarFieldContainer[int]
    bulk_port: int
    def __init__(self, fingerprint: _Optional[str] = ..., parts: _Optional[_Iterable[int]] = ..., bulk_port: _Optional[int] = ...) -> None: ...

class Ids(_message.Message):
    __slots__ = ("data", "width")
    DATA_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    width: int
    def __init__(self, data: _Optional[bytes] = ..., width: _Optional[int] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("nodes", "view", "fanout", "state", "weighted", "details", "max_edges", "skip", "members", "labor_job", "before", "window", "latest", "undrawn", "states", "steps")
    NODES_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    FANOUT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    MAX_EDGES_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    LABOR_JOB_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    UNDRAWN_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    nodes: Ids
    view: int
    fanout: _containers.RepeatedScalarFieldContainer[int]
    state: int
    weighted: bool
    details: bool
    max_edges: int
    skip: int
    members: bool
    labor_job: str
    before: Ids
    window: int
    latest: bool
    undrawn: bool
    states: _containers.RepeatedScalarFieldContainer[int]
    steps: bytes
    def __init__(self, nodes: _Optional[_Union[Ids, _Mapping]] = ..., view: _Optional[int] = ..., fanout: _Optional[_Iterable[int]] = ..., state: _Optional[int] = ..., weighted: bool = ..., details: bool = ..., max_edges: _Optional[int] = ..., skip: _Optional[int] = ..., members: bool = ..., labor_job: _Optional[str] = ..., before: _Optional[_Union[Ids, _Mapping]] = ..., window: _Optional[int] = ..., latest: bool = ..., undrawn: bool = ..., states: _Optional[_Iterable[int]] = ..., steps: _Optional[bytes] = ...) -> None: ...

class HistoryRequest(_message.Message):
    __slots__ = ("job", "node_type", "timelines", "columns", "nodes", "before", "partners", "latest", "windows", "horizon")
    JOB_FIELD_NUMBER: _ClassVar[int]
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    TIMELINES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    PARTNERS_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    job: str
    node_type: int
    timelines: _containers.RepeatedScalarFieldContainer[str]
    columns: _containers.RepeatedScalarFieldContainer[int]
    nodes: Ids
    before: Ids
    partners: Ids
    latest: _containers.RepeatedScalarFieldContainer[int]
    windows: _containers.RepeatedScalarFieldContainer[int]
    horizon: int
    def __init__(self, job: _Optional[str] = ..., node_type: _Optional[int] = ..., timelines: _Optional[_Iterable[str]] = ..., columns: _Optional[_Iterable[int]] = ..., nodes: _Optional[_Union[Ids, _Mapping]] = ..., before: _Optional[_Union[Ids, _Mapping]] = ..., partners: _Optional[_Union[Ids, _Mapping]] = ..., latest: _Optional[_Iterable[int]] = ..., windows: _Optional[_Iterable[int]] = ..., horizon: _Optional[int] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("table", "index", "job", "ids")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    index: int
    job: str
    ids: Ids
    def __init__(self, table: _Optional[str] = ..., index: _Optional[int] = ..., job: _Optional[str] = ..., ids: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class SeedsRequest(_message.Message):
    __slots__ = ("part", "edges", "types", "split", "indices", "with_edge_ids")
    PART_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    WITH_EDGE_IDS_FIELD_NUMBER: _ClassVar[int]
    part: int
    edges: bool
    types: _containers.RepeatedScalarFieldContainer[int]
    split: int
    indices: Ids
    with_edge_ids: bool
    def __init__(self, part: _Optional[int] = ..., edges: bool = ..., types: _Optional[_Iterable[int]] = ..., split: _Optional[int] = ..., indices: _Optional[_Union[Ids, _Mapping]] = ..., with_edge_ids: bool = ...) -> None: ...

class UserIdsRequest(_message.Message):
    __slots__ = ("node_type", "nodes")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    node_type: int
    nodes: Ids
    def __init__(self, node_type: _Optional[int] = ..., nodes: _Optional[_Union[Ids, _Mapping]] = ...) -> None: ...

class FindRequest(_message.Message):
    __slots__ = ("node_type", "ids")
    NODE_TYPE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    node_type: int
    ids: bytes
    def __init__(self, node_type: _Optional[int] = ..., ids: _Optional[bytes] = ...) -> None: ...

class TimelinesRequest(_message.Message):
    __slots__ = ("job", "timelines")
    class Column(_message.Message):
        __slots__ = ("position", "bound")
        POSITION_FIELD_NUMBER: _ClassVar[int]
        BOUND_FIELD_NUMBER: _ClassVar[int]
        position: int
        bound: float
        def __init__(self, position: _Optional[int] = ..., bound: _Optional[float] = ...) -> None: ...
    class Timeline(_message.Message):
        __slots__ = ("name", "edge_types", "view", "weighted", "day", "edge_columns", "source_columns", "by_partner")
        NAME_FIELD_NUMBER: _ClassVar[int]
        EDGE_TYPES_FIELD_NUMBER: _ClassVar[int]
        VIEW_FIELD_NUMBER: _ClassVar[int]
        WEIGHTED_FIELD_NUMBER: _ClassVar[int]
        DAY_FIELD_NUMBER: _ClassVar[int]
        EDGE_COLUMNS_FIELD_NUMBER: _ClassVar[int]
        SOURCE_COLUMNS_FIELD_NUMBER: _ClassVar[int]
        BY_PARTNER_FIELD_NUMBER: _ClassVar[int]
        name: str
        edge_types: _containers.RepeatedScalarFieldContainer[int]
        view: int
        weighted: bool
        day: int
        edge_columns: _containers.RepeatedCompositeFieldContainer[TimelinesRequest.Column]
        source_columns: _containers.RepeatedCompositeFieldContainer[TimelinesRequest.Column]
        by_partner: bool
        def __init__(self, name: _Optional[str] = ..., edge_types: _Optional[_Iterable[int]] = ..., view: _Optional[int] = ..., weighted: bool = ..., day: _Optional[int] = ..., edge_columns: _Optional[_Iterable[_Union[TimelinesRequest.Column, _Mapping]]] = ..., source_columns: _Optional[_Iterable[_Union[TimelinesRequest.Column, _Mapping]]] = ..., by_partner: bool = ...) -> None: ...
    JOB_FIELD_NUMBER: _ClassVar[int]
    TIMELINES_FIELD_NUMBER: _ClassVar[int]
    job: str
    timelines: _containers.RepeatedCompositeFieldContainer[TimelinesRequest.Timeline]
    def __init__(self, job: _Optional[str] = ..., timelines: _Optional[_Iterable[_Union[TimelinesRequest.Timeline, _Mapping]]] = ...) -> None: ...

class Arrays(_message.Message):
    __slots__ = ("data", "arrays")
    class Layout(_message.Message):
        __slots__ = ("dtype", "shape", "offset")
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        offset: int
        def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ...) -> None: ...
    DATA_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    arrays: _containers.RepeatedCompositeFieldContainer[Arrays.Layout]
    def __init__(self, data: _Optional[bytes] = ..., arrays: _Optional[_Iterable[_Union[Arrays.Layout, _Mapping]]] = ...) -> None: ...
