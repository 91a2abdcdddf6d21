"""This program runs schemathesis on the endpoint.

It narrows the schema first, or few requests would get past the checks.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

import workbench
from tests.support import tiny

TEXT = {"type": "string", "maxLength": 30}


def one_of(*values):
    return {"enum": list(values)}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:2]}


def listing(item):
    return {"type": "array", "items": item, "minItems": 1, "maxItems": 3}


KINDS = one_of("object", "string", "array", "integer", "nothing")
SCHEMA = having(type=KINDS, properties={"additionalProperties": having(type=KINDS, enum={})}, required={})
FUNCTION = having(name=one_of("f", "g"), parameters=SCHEMA, input_schema=SCHEMA, strict={})
PART = having(
    type=one_of("text", "input_text", "tool_use", "tool_result", "thinking"),
    text=TEXT,
    content={},
    input={},
    name={},
)
MESSAGE = having(
    role=one_of("user", "assistant", "system", "tool"),
    content={"anyOf": [TEXT, listing(PART)]},
    tool_calls=listing(having(id=TEXT, function=having(name=TEXT, arguments={}))),
    type=one_of("message", "function_call", "function_call_output", "reasoning"),
)
LIKELY = {
    "messages": listing(MESSAGE),
    "input": listing(MESSAGE),
    "tools": listing(FUNCTION),
    "prompt": TEXT,
    "tool_choice": one_of("auto", "required", "f"),
    "response_format": having(type=one_of("json_schema"), schema=SCHEMA),
}


def main(arguments):
    if not (program := shutil.which("schemathesis")):
        sys.exit("schemathesis is not on the PATH. It can live in an environment of its own.")
    with tempfile.TemporaryDirectory() as folder:
        workbench.launch(tiny.save("llama", Path(folder, "tiny")), context=1024)
        endpoint = workbench.serve(port=0, api_key=os.urandom(8).hex())
        root, headers = endpoint.url.removesuffix("/v1"), {"X-Api-Key": endpoint.api_key}
        schema = httpx.get(f"{root}/openapi.json", headers=headers, trust_env=False).json()
        for body in schema["components"]["schemas"].values():
            if "model" in (fields := body.get("properties", {})):
                fields["model"] = one_of("tiny")
                fields |= {name: {"anyOf": [LIKELY[name], fields[name]]} for name in LIKELY if name in fields}
                fields |= {"n": one_of(1, 2, 999)} if "n" in fields else {}
        Path(folder, "schema.json").write_text(json.dumps(schema))
        options = ["--url", root, "--checks", "not_a_server_error", "-H", f"X-Api-Key: {endpoint.api_key}"]
        status = subprocess.run([program, "run", "schema.json", *options, *arguments], cwd=folder).returncode
        print("Responses by status:", dict(endpoint._tracker.statuses), endpoint.logs(), sep="\n")
        sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
