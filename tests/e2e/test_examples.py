"""The manual's examples, page by page, in a real kernel.

A folder wins over a Hub id of the same name, so tiny models stand in for the large ones.
"""

import json
import re
import shutil

import pytest
from huggingface_hub import constants

from tests.support import ROOT, SMOL, checkpoints, drawing, servers, tiny
from tests.support.kernel import Kernel

# These need another machine, a GPU or a download of gigabytes. test_docs.py parses them.
NOT_RUN = re.compile(r"%llm attach |%llm install vision|%pip |%llm check|--ray |--hosts |cuda:|--engine vllm")
NOT_INSTALLED = re.compile(
    r"\b(from|import) (agents|cohere|litellm|pydantic_ai|sentence_transformers)\b|jupyter_ai"
)
SHORT = {"max_position_embeddings": 640}  # random weights seldom end a reply, so the context does
MODEL = "model = workbench.launch('HuggingFaceTB/SmolLM2-360M-Instruct', in_kernel=True)"

# For each page, what it takes for granted, and what must hold after it.
PAGES = {
    "README.md": ("", "httpx.get(workbench.serve().url[:-2] + 'health').json()['models']['ready'] == 1"),
    "docs/clients.md": (
        "workbench.launch('MODEL', name='NAME', in_kernel=True)\nendpoint = workbench.serve()",
        "chat.invoke('Hi', max_tokens=4).usage_metadata['output_tokens']",
    ),
    "docs/endpoint.md": (
        f"{MODEL}\nimport openai\nJUPYTERHUB_TOKEN = WORKBENCH_KEY = 'unused'",
        "model.requests().origin.iloc[-1] == 'http'",
    ),
    "docs/engines.md": ("", "len(workbench.models()) == 2 and not LlamaServer.__abstractmethods__"),
    "docs/evaluation.md": (
        f"{MODEL}\ndf = pd.DataFrame({{'review': ['Broken.', 'Lovely.'], 'label': ['yes', 'no']}})",
        "result.summary.kl[0] > 0",
    ),
    "docs/internals.md": (
        f"{MODEL}\nfrom tests.support.library import train\ntrain('MODEL', 'run/checkpoint-100')",
        "len(rows) == 2 and model.requests().adapter.iloc[-1] == 'step-100'",
    ),
    "docs/launching.md": (
        f"(draft := Path({SMOL!r})).symlink_to(Path('MODEL').resolve())",  # the other pages need the real one
        "not draft.unlink() and [m.name for m in workbench.models()] == "
        "['SmolLM2-360M-Instruct', 'tuned', 'SmolLM2-1.7B-Instruct']",
    ),
    "docs/magics.md": (
        f"{MODEL}\nnotes = 'the minutes'",
        "model.requests(texts=True).prompt.str.contains('the minutes. The $5', "
        "regex=False).any() and len(talk) == 5",
    ),
    "docs/objects.md": (
        """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained('MODEL', dtype='float32')
tok = transformers.AutoTokenizer.from_pretrained('MODEL')
settings = transformers.TrainingArguments('run', max_steps=1, use_cpu=True, disable_tqdm=True)
rows = [{'input_ids': [5, 6, 7], 'labels': [5, 6, 7]}]
trainer = transformers.Trainer(model, settings, train_dataset=rows)
""",
        "trainer.state.global_step == 1 and served.requests().origin.iloc[-1] == 'python'",
    ),
    "docs/panels.md": (
        f"workbench.launch('MODEL', name='SmolLM2-135M', in_kernel=True)\n{MODEL}",
        "table.temperature.tolist() == [0, 1] and table.error.isna().all()",
    ),
    "docs/python.md": (
        "",
        "all(reply.text for reply in replies) and reply.messages[-1]['role'] == 'assistant'",
    ),
    "docs/traffic.md": (
        MODEL,
        "len(result.frame) == 4 and len(endpoint.requests()) == 2 and model.status == 'ready'",
    ),
    "docs/records.md": (
        f"{MODEL}\nmodel.ask('Hi', max_tokens=8)",
        "'plotly' in Path('report.html').read_text()",
    ),
    "docs/retrieval.md": ("", "vectors.shape == (2, 384) and 'Paris' in _.document.iloc[0]"),
    "docs/scaling.md": ("", "workbench.get().requests().engine_id.nunique() == 2"),
    "docs/tables.md": (
        f"{MODEL}\ndf = pd.DataFrame({{'review': ['Broken.', 'Lovely.']}})",
        "labels.answer.isin(['yes', 'no']).tolist() == [True, True] and Path('labels.db').exists()",
    ),
    "docs/tools.md": (
        f"import pydantic\nmodel = workbench.launch({SMOL!r}, in_kernel=True)\n"
        "messages = [{'role': 'user', 'content': 'Do I need a coat in Oslo?'}]",
        "model.requests().finish_reason.iloc[-1] != 'error' and bool(reply.messages)",
    ),
    "docs/vision.md": (
        "model = workbench.launch('HuggingFaceTB/SmolVLM-256M-Instruct', name='first', in_kernel=True)\n"
        "before = after = 'photo.jpg'\ndf = pd.DataFrame({'path': [before]})",
        "(model.requests().encoding_s > 0).any() and len(workbench.models()) == 2",
    ),
}


def examples(page):
    found = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [example for example in found if not (NOT_RUN.search(example) or NOT_INSTALLED.search(example))]


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, tiny_folder, tiny_gguf, vision_folder):
    home = tmp_path_factory.mktemp("home")
    model = tiny.save("llama", home / "MODEL", sizes={"max_position_embeddings": 2048})
    settings = json.loads((file := model / "generation_config.json").read_text())
    file.write_text(json.dumps(settings | {"max_new_tokens": 40}))  # so that a conversation can go on
    for name in ("SmolLM2-360M-Instruct", "SmolLM2-1.7B-Instruct"):
        shutil.copytree(model, home / "HuggingFaceTB" / name)
    vision = shutil.copytree(vision_folder, home / "HuggingFaceTB" / "SmolVLM-256M-Instruct")
    text = json.loads((vision / "config.json").read_text())["text_config"]
    checkpoints.edit_config(vision, text_config=text | SHORT)
    shutil.copytree(tiny_folder, home / "my models" / "tuned")
    for name in ("models/tuned-Q8_0.gguf", "OWNER/REPOSITORY/other-Q4_K_M.gguf"):
        (home / name).parent.mkdir(parents=True)
        shutil.copy(tiny_gguf, home / name)
    drawing.noise(0).save(home / "photo.jpg")
    (home / "clip.mp4").write_bytes(drawing.film([drawing.noise(seed) for seed in range(3)]))
    kernel = Kernel()
    kernel.ok(f"""
import os, httpx, pandas as pd, workbench
from pathlib import Path
os.environ.update(HOME={str(home)!r}, HF_HOME={constants.HF_HOME!r})
os.chdir(Path.home())
%load_ext workbench
""")
    yield kernel
    kernel.close()


def test_no_page_is_left_out():
    pages = (str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    assert set(filter(examples, pages)) == set(PAGES)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs_from_top_to_bottom(kernel, page):
    if page == "docs/engines.md":
        servers.need("llama.cpp")
    before, after = PAGES[page]
    try:
        for cell in (before, *examples(page)):
            kernel.ok(cell)
        assert kernel.value(f"bool({after})")
    finally:
        kernel.run("%llm stop --all\n%llm stop --endpoint")
