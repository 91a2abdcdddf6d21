"""A real Ollama and a real mlx_lm.server, attached as models."""

import os
import subprocess
import sys

import pytest

import workbench
from tests.support import gguf_files, servers, tiny
from tests.support.samples import Part

NAMES = ["tiny:latest", "someone/tiny:latest", "hf.co/someone/tiny-GGUF:F32"]
TEMPLATE = "{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}assistant:"


@pytest.fixture(autouse=True)
def detach(launch):
    """`launch` stops the models that a test leaves."""


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """This model writes only ASCII, since Ollama drops bytes that are no UTF-8."""
    folder = tiny.save_ascii(tmp_path_factory.mktemp("ollama"))
    return gguf_files.convert(folder, folder / "tiny.gguf")


@pytest.fixture(scope="module")
def ollama(gguf):
    servers.need("ollama")
    port = servers.free_port()
    environment = os.environ | {
        "HOME": str(gguf.parent),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "256",
        "HTTPS_PROXY": f"http://127.0.0.1:{servers.free_port()}",  # so that nothing leaves this machine
    }
    (recipe := gguf.with_name("Modelfile")).write_text(f'FROM {gguf}\nTEMPLATE """{TEMPLATE}"""\n')
    with servers.running(["ollama", "serve"], port, environment, route="") as url:
        for arguments in (
            ["create", NAMES[0], "-f", recipe],
            *(["cp", NAMES[0], name] for name in NAMES[1:]),
        ):
            subprocess.run(["ollama", *arguments], env=environment, check=True, capture_output=True)
        yield url


@pytest.mark.parametrize("name", NAMES)
def test_ollama_is_recognized_whoever_published_the_model_and_drops_no_message(ollama, name):
    model = workbench.attach(ollama, model=name, force=True)
    assert (model._deployment.info.engine, model._deployment.info.context) == ("Ollama", 256)
    turns = [{"role": role, "content": "x" * 60} for role in ("user", "assistant") * 3]
    with pytest.raises(workbench.WorkbenchError, match="OLLAMA_CONTEXT_LENGTH"):
        model.ask([*turns, {"role": "user", "content": "Hi"}], max_tokens=1)


def test_ollama_gives_the_logprobs_of_our_own_engine(ollama, gguf, launch):
    servers.need("llama.cpp")
    theirs, ours = workbench.attach(ollama, model=NAMES[0], force=True), launch(gguf, force=True)
    options = {"max_tokens": 6, "temperature": 0, "logprobs": 3}
    expected = ours.complete("user: Hi\nassistant:", **options)
    for reply in (theirs.ask("Hi", **options), theirs.complete("user: Hi\nassistant:", **options)):
        assert (reply.text, reply.usage.total_tokens) == (expected.text, expected.usage.total_tokens)
        assert list(reply.tokens.logprob) == pytest.approx(list(expected.tokens.logprob), abs=0.02)


def test_ollama_keeps_to_a_schema_and_refuses_what_it_would_pass_over(ollama):
    model = workbench.attach(ollama, model=NAMES[0], force=True)
    assert model.ask("Hi", schema={"enum": ["tea"]}, max_tokens=60, temperature=0).parsed == "tea"
    for option in ({"top_k": 3}, {"logit_bias": {70: 1}}, {"choices": ["a", "b"]}):
        with pytest.raises(workbench.WorkbenchError, match="cannot be passed to Ollama"):
            model.ask("Hi", **option)


def test_mlx_lms_server_is_recognized_and_a_schema_is_refused(gguf, launch):
    servers.need("mlx")
    port, folder = servers.free_port(), gguf.parent
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", folder, "--port", str(port)]
    with servers.running(command, port, os.environ | {"HF_HUB_OFFLINE": "1"}) as url:
        theirs = workbench.attach(url, model=str(folder), name="theirs", force=True)
        assert theirs._deployment.info.engine == "mlx_lm.server"
        options = {"max_tokens": 3, "temperature": 1, "top_k": 1}
        assert theirs.ask("Hi", **options).text == launch(folder, force=True).ask("Hi", **options).text
        for option in ({"schema": Part}, {"logprobs": True}):
            with pytest.raises(workbench.WorkbenchError, match=r"cannot be passed to mlx_lm\.server"):
                theirs.ask("Hi", **option)
