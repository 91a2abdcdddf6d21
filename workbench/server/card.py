"""What the serve card says."""

import json
import shlex

from workbench.server.keys import KEY_VARIABLE


def snippets(url: str, model: str, *, has_key: bool) -> dict[str, str]:
    """For another program, so the key comes from its environment and never stands in them."""
    messages = [{"role": "user", "content": "Hi"}]
    key = f'os.environ["{KEY_VARIABLE}"]' if has_key else '"none"'
    python = (
        f"import {'os, ' * has_key}openai\n"
        f'client = openai.OpenAI(base_url="{url}", api_key={key})\n'
        f"answer = client.chat.completions.create(\n"
        f"    model={json.dumps(model)}, messages={json.dumps(messages)}\n)\n"
        "print(answer.choices[0].message.content)"
    )
    curl = [
        f"curl {shlex.quote(f'{url}/chat/completions')} -H 'Content-Type: application/json'",
        *[f'-H "Authorization: Bearer ${KEY_VARIABLE}"'] * has_key,
        f"-d {shlex.quote(json.dumps({'model': model, 'messages': messages}))}",
    ]
    hint = f"# Set {KEY_VARIABLE} to the key.\n" * has_key
    here = "# In this notebook, workbench.serve().client() is such a client.\n"
    return {"openai": hint + here + python, "curl": hint + " \\\n  ".join(curl)}
