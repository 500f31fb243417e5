"""Rewrites a JSON schema in the terms that llguidance takes."""

from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_ONE_SCHEMA = ("items", "additionalProperties", "additionalItems", "propertyNames")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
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
    if names := _listed(result.pop("propertyNames", None), root):
        known, others = result.get("properties"), result.get("additionalProperties", True)
        known = known if isinstance(known, Mapping) else {}
        result["properties"] = {name: known.get(name, others) for name in names}
        result["additionalProperties"] = False
    return result


def _listed(names: object, root: Schema) -> list[str]:
    """The strings that a schema allows, if it lists them."""
    if isinstance(names, Mapping) and str(names.get("$ref")).startswith("#/$defs/"):
        definitions = root.get("$defs")
        key = names["$ref"].removeprefix("#/$defs/")
        names = definitions.get(key) if isinstance(definitions, Mapping) else None
    match names:
        case {"enum": list(values)}:
            return [str(value) for value in values]
        case {"const": value}:
            return [str(value)]
    return []
