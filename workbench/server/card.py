"""Write the example code on the endpoint's card."""

import json
import shlex

from workbench.server.http.keys import KEY_VARIABLE

_EXAMPLES: dict[str, tuple[str, dict[str, object], str]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Hi"}]},
        ".choices[0].message.content",
    ),
    "embed": ("embeddings", {"input": ["Hi"]}, ".data[0].embedding"),
    "rerank": ("rerank", {"query": "Hi", "documents": ["Hello", "Tea"]}, '["results"]'),
}


def snippets(url: str, model: str, task: str, *, has_key: bool) -> dict[str, str]:
    """Return client code for `openai` and for curl. It reads the key from the environment, never inline."""
    route, fields, result = _EXAMPLES[task]
    body = {"model": model, **fields}
    key = f'os.environ["{KEY_VARIABLE}"]' if has_key else '"none"'
    arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in body.items())
    call = f"{route.replace('/', '.')}.create(\n    {arguments}\n)"
    if task == "rerank":  # the client has no method for it
        call = f'post(\n    "/rerank", cast_to=object, body={json.dumps(body)}\n)'
    python = (
        f"import {'os, ' if has_key else ''}openai\n"
        f'client = openai.OpenAI(base_url="{url}", api_key={key})\n'
        f"answer = client.{call}\n"
        f"print(answer{result})"
    )
    curl = [f"curl {shlex.quote(f'{url}/{route}')} -H 'Content-Type: application/json'"]
    if has_key:
        curl.append(f'-H "Authorization: Bearer ${KEY_VARIABLE}"')
    curl.append(f"-d {shlex.quote(json.dumps(body))}")
    hint = f"# Set {KEY_VARIABLE} to the key.\n" if has_key else ""
    here = "# In this notebook, workbench.serve().client() is such a client.\n"
    return {"openai": hint + here + python, "curl": hint + " \\\n  ".join(curl)}
