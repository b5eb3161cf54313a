"""Messages of any type, filled with the values that break things."""

import math

from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

seeded = settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
_TEXTS = [
    "{",
    "[]",
    '{"type": 1}',
    '{"$ref": "#"}',
    "(a*)*b",
    "\\",
    "\0",
    "user",
    "required",
    "é" * 999,
]
_TEXTS += ["[" * 5000, '{"a":' * 200 + "1" + "}" * 200, "start: start", "target", "{{ 1 / 0 }}"]
texts = st.sampled_from(_TEXTS) | st.text(
    st.characters(codec="utf-8", exclude_characters=":"), max_size=8
)  # never an address
_FLOATS = st.sampled_from([math.nan, math.inf, -1.0, 0.0, 1e-30, 0.5, 1.0, 1e30])


def _integers(*edges):
    return st.sampled_from([0, 1, 2, 3, 16, 255, 319, 320, 2**31 - 1, *edges])


_SCALARS = {
    Field.CPPTYPE_INT32: _integers(-1, -(2**31)),
    Field.CPPTYPE_INT64: _integers(-1, -(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT64: _integers(2**64 - 1),
    Field.CPPTYPE_FLOAT: _FLOATS,
    Field.CPPTYPE_DOUBLE: _FLOATS,
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_STRING: texts,
}


def _values(field):
    kind = field.message_type
    if kind and kind.GetOptions().map_entry:
        return st.dictionaries(*map(_values, kind.fields), max_size=2)
    if field.type == Field.TYPE_BYTES:
        one = st.sampled_from([b"", b"a", b"b", bytes(32), bytes(999)])
    elif field.enum_type:
        one = st.sampled_from([*field.enum_type.values_by_number, 99])
    else:
        one = fields_of(kind) if kind else _SCALARS[field.cpp_type]
    return st.lists(one, max_size=3) if field.is_repeated else one


def some_of(strategies, most=3):
    """Few at a time, so that one bad value does not hide all the others."""
    names = st.lists(st.sampled_from(list(strategies)), max_size=most, unique=True)
    return names.flatmap(lambda names: st.fixed_dictionaries({n: strategies[n] for n in names}))


def fields_of(descriptor):
    fields = [field for field in descriptor.fields if field.message_type is not descriptor]
    strategies = {field.name: _values(field) for field in fields}  # none that nests without end
    return some_of(strategies) if strategies else st.just({})


def spoiled(good):
    """A good message, with a few fields replaced or added."""

    def spoil(fields):
        message = type(good)()
        message.CopyFrom(good)
        message.MergeFrom(type(good)(**fields))
        return message

    return fields_of(good.DESCRIPTOR).map(spoil)


json_values = st.recursive(
    st.none() | st.booleans() | _integers(-1, 10**30) | _FLOATS | texts | st.just("\ud800"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "function", "name", "json", "schema", "5"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=5,
)
