"""Serialization of labels that have no JSON type. Each is stored as `{"label_type": name, "fields": [...]}`."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

LABEL_KEYS = {"label_type", "fields"}


def encode_label(label: Any) -> dict[str, Any] | None:
    """Return the JSON object for `label`, or None for an unsupported type. An interval's endpoints are not encoded."""
    description = _describe_pandas_label(label) or _describe_standard_label(label)
    if description is None:
        return None
    label_type, *fields = description
    return {"label_type": label_type, "fields": fields}


def decode_label(json_object: dict[str, Any]) -> Any:
    """Return the label that `encode_label` has encoded as `json_object`."""
    label_type = json_object["label_type"]
    if label_type not in _DECODERS:
        raise ValueError(f"a label has the unknown type {label_type!r}")
    return _DECODERS[label_type](*json_object["fields"])


def _describe_pandas_label(label: Any) -> list[Any] | None:
    import pandas as pd

    match label:
        case pd.Timestamp():
            return ["Timestamp", label.isoformat(), label.unit, _get_zone_name(label)]
        case pd.Timedelta():
            return ["Timedelta", int(label.to_timedelta64().astype(np.int64)), label.unit]
        case pd.Period():
            return ["Period", label.ordinal, label.freqstr]
        case pd.Interval():
            return ["Interval", label.left, label.right, label.closed]
    return None


def _describe_standard_label(label: Any) -> list[Any] | None:
    match label:
        case datetime.datetime():
            return ["datetime", label.isoformat(), _get_zone_name(label)]
        case datetime.date():
            return ["date", label.isoformat()]
        case datetime.time():
            return ["time", label.isoformat()]
        case datetime.timedelta():
            return ["timedelta", label.days, label.seconds, label.microseconds]
        case Decimal():
            return ["Decimal", str(label)]
        case bytes():
            return ["bytes", label.hex()]
    return None


def _get_zone_name(label: datetime.datetime) -> str | None:
    """Return the IANA name of a `zoneinfo` or `pytz` time zone. Any other zone is stored as its UTC offset."""
    return getattr(label.tzinfo, "key", None) or getattr(label.tzinfo, "zone", None)


def _convert_to_zone(label: datetime.datetime, zone_name: str | None) -> datetime.datetime:
    from zoneinfo import ZoneInfo  # its import is slow, and every process loads this module

    return label if zone_name is None else label.astimezone(ZoneInfo(zone_name))


def _decode_datetime(text: str, zone_name: str | None) -> datetime.datetime:
    return _convert_to_zone(datetime.datetime.fromisoformat(text), zone_name)


def _decode_timestamp(text: str, unit: Any, zone_name: str | None) -> datetime.datetime:
    import pandas as pd

    return _convert_to_zone(pd.Timestamp(text).as_unit(unit), zone_name)


def _decode_timedelta(count: int, unit: Any) -> Any:
    import pandas as pd

    return pd.Timedelta(np.timedelta64(count, unit))


def _decode_period(ordinal: int, frequency: str) -> Any:
    import pandas as pd

    return pd.Period(ordinal=ordinal, freq=frequency)


def _decode_interval(left: Any, right: Any, closed: Any) -> Any:
    import pandas as pd

    return pd.Interval(left, right, closed)


_DECODERS: dict[str, Callable[..., Any]] = {
    "Timestamp": _decode_timestamp,
    "Timedelta": _decode_timedelta,
    "Period": _decode_period,
    "Interval": _decode_interval,
    "datetime": _decode_datetime,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "Decimal": Decimal,
    "bytes": bytes.fromhex,
}
