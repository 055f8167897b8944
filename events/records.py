"""The stored record, its codec and its hash chain."""

import functools
import hashlib
import operator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from mcpledger.events.inputs import AnyInput, Observed
from mcpledger.events.kinds import Event, auth, gates, lifecycle, model, runs, traffic, transports
from mcpledger.events.text import clean_text, map_strings

FORMAT = 1
NO_EFFECTS = Raw(b"[]")
_SHA256 = hashlib.sha256()

EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind
    for module in (runs, lifecycle, traffic, transports, auth, gates, model)
    for kind in vars(module).values()
    # Bases that only share fields keep the default tag, which is the class's name.
    if isinstance(kind, type) and issubclass(kind, Event) and kind.__struct_config__.tag != kind.__name__
}


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    """One input, with what was decided. It is committed before its effects run."""

    time: int  # Wall clock, in milliseconds since 1970.
    mono: int  # Milliseconds since the run began.
    server: str  # Empty for the host itself.
    input: AnyInput
    events: tuple[Event, ...] = ()
    effects: Raw = NO_EFFECTS
    payload: str | None = None  # Only with capture="full".


class RecordEvents(Struct, frozen=True, gc=False):
    """The part of a record that views fold: cheaper to decode, and independent of the inputs."""

    time: int
    server: str
    events: tuple[Event, ...] = ()
    payload: str | None = None


class UnknownEvent(Event, frozen=True, tag="unknown"):
    """Stands in for an event from a later release."""

    fields: dict[str, Any] = {}


def _stored(base: type[Struct]) -> Any:
    """The stored form of `base`: its events are the union of all kinds."""
    any_event = functools.reduce(operator.or_, EVENT_TYPES.values())
    field = ("events", tuple[any_event, ...], ())  # type: ignore[valid-type]
    return msgspec.defstruct(base.__name__, [field], bases=(base,), frozen=True, gc=False)


# These refuse the inputs and events of a later release, which `decode_record` and `decode_entry` take.
KnownRecord = _stored(Record)
KNOWN_RECORDS: "msgspec.json.Decoder[Record]" = msgspec.json.Decoder(KnownRecord)
KNOWN_ENTRIES: "msgspec.json.Decoder[RecordEvents]" = msgspec.json.Decoder(_stored(RecordEvents))
_encode = msgspec.json.Encoder().encode


def encode(value: Any) -> bytes:
    """Encode for the log. This may alter a value, so payloads go through `encode_exactly` instead."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        # A lone surrogate, as in a file name, must not stop the record from being written.
        plain = msgspec.to_builtins(value, builtin_types=(Raw,), str_keys=True)
        return _encode(map_strings(plain, clean_text))


def decode_record(body: bytes) -> Record:
    """Decode a record, or raise `msgspec.DecodeError`. A later release's input becomes `Observed`."""
    try:
        return KNOWN_RECORDS.decode(body)
    except msgspec.ValidationError:
        loose = msgspec.json.decode(body, type=_LooseRecord)
        stimulus = _known_or(Observed(), loose.input, _INPUT_TAGS, AnyInput)
        return Record(
            loose.time, loose.mono, loose.server, stimulus, loose.kinds(), loose.effects, loose.payload
        )


def decode_entry(body: bytes) -> RecordEvents:
    try:
        return KNOWN_ENTRIES.decode(body)
    except msgspec.ValidationError:
        loose = msgspec.json.decode(body, type=_LooseRecord)
        return RecordEvents(loose.time, loose.server, loose.kinds(), loose.payload)


def event_fields(event: Event) -> dict[str, Any]:
    """The event as JSON values: its `type` and every field, defaults included."""
    if isinstance(event, UnknownEvent):
        return event.fields
    fields: dict[str, Any] = msgspec.to_builtins(msgspec.structs.asdict(event), str_keys=True)
    return {"type": event.__struct_config__.tag} | fields


def chain_start(run: str) -> bytes:
    return hashlib.sha256(run.encode()).digest()


def chain(previous: bytes, body: bytes) -> bytes:
    digest = _SHA256.copy()  # A third faster than a new hash object.
    digest.update(previous + body)
    return digest.digest()


_INPUT_TAGS = {kind.__struct_config__.tag for kind in AnyInput.__args__}


class _LooseRecord(Struct):
    """A record whose input and events may come from a later release."""

    time: int
    mono: int
    server: str
    input: dict[str, Any]
    events: tuple[dict[str, Any], ...] = ()
    effects: Raw = NO_EFFECTS
    payload: str | None = None

    def kinds(self) -> tuple[Event, ...]:
        return tuple(
            _known_or(UnknownEvent(fields), fields, EVENT_TYPES, EVENT_TYPES.get(str(fields.get("type"))))
            for fields in self.events
        )


def _known_or(stand_in: Any, fields: dict[str, Any], tags: Any, kind: Any) -> Any:
    return msgspec.json.decode(encode(fields), type=kind) if str(fields.get("type")) in tags else stand_in
