"""Type a tool call's arguments in the formats that write them as tagged pairs, with strings unquoted."""

import ast
import json
from contextlib import suppress
from functools import reduce
from typing import Any

Schema = dict[str, Any]
_KINDS = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
}
_MAX_DEPTH = 6  # a $ref may lead back to itself


def branches(schema: object, root: Schema, depth: int = 0) -> list[Schema]:
    """Return a schema's alternatives, each with one type or none."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return [{}]
    if isinstance(path := schema.get("$ref"), str):
        with suppress(KeyError, TypeError):
            return branches(reduce(lambda node, key: node[key], path.split("/")[1:], root), root, depth + 1)
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return [branch for option in options for branch in branches(option, root, depth + 1)]
    if "const" in schema:
        schema = schema | {"enum": [schema["const"]]}
    kinds = schema.get("type") or ("string" if _are_texts(schema.get("enum")) else None)
    kinds = list(kinds) if isinstance(kinds, list) else [kinds]
    if schema.get("nullable"):
        kinds.append("null")
    return [schema | {"type": str(kind)} if kind else schema for kind in kinds]


def text_rules(schema: object, root: Schema) -> Schema | None:
    """Return a schema's rules for its string, or None if it allows any other type but null."""
    others = [branch for branch in branches(schema, root) if branch.get("type") != "null"]
    if not others or any(branch.get("type") != "string" for branch in others):
        return None
    if all(isinstance(branch.get("enum"), list) for branch in others):
        return {"enum": [choice for branch in others for choice in branch["enum"] if isinstance(choice, str)]}
    return others[0] if len(others) == 1 else {}


def typed(text: str, schema: object, root: Schema) -> object:
    """Parse a value by its schema. Only the schema can distinguish the postcode 1234 from the number."""
    kinds = [branch.get("type", "") for branch in branches(schema, root)]
    if text.strip() in ("null", "None") and "null" in kinds:
        return None
    value = load(text)
    is_admitted = any(isinstance(value, _KINDS.get(kind, ())) for kind in kinds)
    return text if text_rules(schema, root) is not None or ("string" in kinds and not is_admitted) else value


def load(text: str) -> object:
    """Parse JSON or a Python literal, or else return the text itself."""
    with suppress(ValueError):
        return json.loads(dump(json.loads(text, strict=False)))
    if text.strip() in ("True", "False") or text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(dump(ast.literal_eval(text.strip())))
    return text


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _are_texts(values: object) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, str) for value in values)
