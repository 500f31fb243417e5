"""Reads JSON schemas, and rewrites them in the terms that llguidance takes."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems", "propertyNames")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
_UNIONS = ("anyOf", "oneOf")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)


def enforceable(schema: Any, root: Schema | None = None) -> Any:
    """Drops `uniqueItems` and unknown formats, and spells out the keys of `propertyNames`."""
    if not isinstance(schema, Mapping):
        return schema
    root, result = schema if root is None else root, dict(schema)
    for key, value in schema.items():
        if key in _ONE_SCHEMA:
            result[key] = enforceable(value, root)
        elif key in _LISTS and isinstance(value, list):
            result[key] = [enforceable(member, root) for member in value]
        elif key in _MAPS and isinstance(value, Mapping):
            result[key] = {name: enforceable(member, root) for name, member in value.items()}
    result.pop("uniqueItems", None)
    if result.get("format") not in _FORMATS:
        result.pop("format", None)
    if names := _listed_names(result.pop("propertyNames", None), root):
        known, others = result.get("properties"), result.get("additionalProperties", True)
        known = known if isinstance(known, Mapping) else {}
        result["properties"] = {name: known.get(name, others) for name in names}
        result["additionalProperties"] = False
    return result


def _listed_names(names: object, root: Schema) -> list[str]:
    """The strings that a schema allows, if it lists them."""
    lists = [listed_values(option) for option in alternatives(names, root)]
    return [] if None in lists else [str(value) for values in lists for value in values or ()]


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """What a value may be, with references followed and unions spread, each of one type at most."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    while waiting:
        option = waiting.pop()
        if not isinstance(option, Mapping):
            found += [{}] if option else []
            continue
        rest = dict(option)
        if isinstance(reference := rest.pop("$ref", None), str):
            members = [] if reference in followed else [_resolved(reference, root)]
            followed.add(reference)
        elif key := next((key for key in _UNIONS if isinstance(rest.get(key), list)), None):
            members = rest.pop(key)
        elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
            members = rest.pop("allOf")
        elif isinstance(rest.get("type"), list):
            members = [{"type": name} for name in rest.pop("type")]
        else:
            found.append(option)
            continue
        waiting += [rest | dict(m) if isinstance(m, Mapping) else m for m in reversed(members)]
    return found


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _resolved(reference: str, root: Schema) -> object:
    target: object = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target
