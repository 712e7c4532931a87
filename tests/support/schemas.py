"""JSON schemas of many kinds. Every value that they allow is short, so that even a random model gets to its end."""

import enum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class Size(enum.Enum):
    small = "small"
    large = "größer"


class Item(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["item"]
    size: Size
    note: str | None = Field(max_length=8)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")
    items: list[Item] = Field(min_length=1, max_length=2)
    paid: bool


WORD, DIGIT = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": -5, "maximum": 120}),
    record(["b"], a=WORD, b={"type": "boolean"}, c={"type": "null"}),
    {"enum": ["yes", 'a "quoted" word', "cafe\u0301", "日本語", "<think>", 3, None, [1]]},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, day={"type": "string", "format": "date"}),
    record(id={"type": "string", "format": "uuid"}, address={"type": "string", "format": "ipv4"}),
    {"anyOf": [record(tag={"const": "a"}, value=DIGIT), record(tag={"const": "b"}, value=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 500, "multipleOf": 7}]},
    {"$defs": {"point": record(x=DIGIT, y=DIGIT)}}
    | record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
    {"type": "string", "minLength": 3, "maxLength": 5},
    Order.model_json_schema(),
]
