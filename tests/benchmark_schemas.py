"""Of 100 sampled replies from SmolLM2-135M that end by themselves, how many are valid for their schema.

python tests/benchmark_schemas.py MODEL.gguf llamacpp|triton
"""

import json
import sys
from itertools import count

import jsonschema

from redkiln.engine.api.events import Fragment
from redkiln.engine.api.messages import ANY_OBJECT, Message, Request
from redkiln.engine.settings import Sampling
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load

WANTED = 100
QUESTION = (Message("user", "Name a city, in JSON."),)
SCHEMAS = [
    {"properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"], "additionalProperties": False}
    | ANY_OBJECT,
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 40}, "minItems": 1, "maxItems": 2},
    {"type": "string", "pattern": "^[A-Z][a-z]{2,6}$"},
    {"anyOf": [{"enum": ["Köln", "東京", None]}, {"type": "number", "exclusiveMinimum": 0, "maximum": 1}]},
    {"type": "array", "prefixItems": [{"$ref": "#/$defs/b"}], "items": False, "$defs": {"b": {"type": "boolean"}}},
]


def is_valid(answer, schema):
    try:
        jsonschema.validate(json.loads(answer), schema)
    except (ValueError, jsonschema.ValidationError):
        print(f"invalid: {answer!r}")
        return False
    return True


def main(model, engine):
    outcomes, answers = [], set()
    with Worker() as worker:
        list(worker.run(Load(model, {"engine": engine, "context": 256, "speculation": "lookup", "threads": 1})))
        for seed in count():
            schema, sampling = SCHEMAS[seed % len(SCHEMAS)], Sampling(temperature=1, seed=seed, max_tokens=24)
            *events, finished = worker.run(Request(QUESTION, sampling, constraint=schema))
            if finished.stop_reason == "end_of_turn":
                answers.add(answer := "".join(one.answer for one in events if isinstance(one, Fragment)))
                outcomes.append(is_valid(answer, schema))
                print(f"{engine}: {sum(outcomes)} of {len(outcomes)} valid", end=", ")
                print(f"{len(answers)} distinct, {seed + 1 - len(outcomes)} cut off", flush=True)
            if len(outcomes) == WANTED:
                break
    return all(outcomes)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
