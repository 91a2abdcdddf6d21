"""Images over HTTP, in magics, tables and panels, and on their way to a server."""

import base64

import anthropic
import numpy as np
import openai
import pandas as pd
import pytest

import workbench
from tests.support import command, eventually, servers
from tests.support.drawing import film, noise, part_of, url_of
from tests.support.kernel import Kernel
from tests.support.media import IMAGE, PNG, Gallery
from workbench.types.errors import InputError

BRIEF = {"max_tokens": 12, "temperature": 0}
QUESTION = {"type": "text", "text": "Well?"}


@pytest.fixture(scope="module")
def model(vision_folder):
    model = workbench.launch(vision_folder, name="vision", in_kernel=True, device="cpu")
    yield model
    model.stop()


@pytest.fixture(scope="module")
def answers(model):
    """To the question, about the images 0, 1 and 2."""
    texts = [model.ask("Well?", images=noise(seed), **BRIEF).text for seed in range(3)]
    assert len(set(texts)) == 3
    return texts


def chat(client, *parts, **options):
    messages = [{"role": "user", "content": [*parts, QUESTION]}]
    return client.chat.completions.create(model="vision", messages=messages, **BRIEF, **options)


def test_every_protocol_takes_an_image(model, answers, endpoint, client, http):
    assert [choice.message.content for choice in chat(client, part_of(noise(1)), n=2).choices] == [
        answers[1]
    ] * 2
    video = film([noise(1), noise(2)])
    watched = chat(client, {"type": "video_url", "video_url": {"url": url_of(video, "video/mp4")}})
    assert watched.choices[0].message.content == model.ask("Well?", videos=video, **BRIEF).text

    parts = [
        {"type": "input_image", "image_url": url_of(PNG), "detail": "auto"},
        QUESTION | {"type": "input_text"},
    ]
    settings = {"model": "vision", "max_output_tokens": 12, "temperature": 0}
    first = client.responses.create(input=[{"role": "user", "content": parts}], **settings)
    assert first.output_text == answers[0]
    later = client.responses.create(input="And?", previous_response_id=first.id, **settings)
    assert later.usage.input_tokens_details.cached_tokens > 80

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, QUESTION]}]
    with anthropic.Anthropic(base_url=endpoint.url.removesuffix("/v1"), api_key=endpoint.api_key) as other:
        assert (
            other.messages.create(model="vision", messages=messages, max_tokens=12).content[0].text
            == answers[0]
        )
        assert (
            other.messages.count_tokens(model="vision", messages=messages).input_tokens
            == first.usage.input_tokens
        )


def test_an_agents_damaged_image_costs_none_of_the_others(model, client):
    whole = part_of(noise(1))["image_url"]["url"]
    damaged = {"type": "image_url", "image_url": {"url": whole[: len(whole) // 8 * 4 + whole.index(",") + 1]}}
    results = [
        {"role": "tool", "content": [part]} for part in (part_of(noise(0)), damaged, part_of(noise(2)))
    ]
    messages = [{"role": "user", "content": "Look."}, {"role": "assistant", "content": "Yes."}, *results]
    client.chat.completions.create(model="vision", messages=messages, max_tokens=1)
    prompt = model.requests(texts=True)["prompt"].iloc[-1]
    assert (prompt.count("[Left out: "), prompt.count("[image")) == (1, 2)


def test_a_url_is_fetched_only_from_a_listed_host_and_a_path_never(
    model, answers, endpoint, client, tmp_path
):
    (path := tmp_path / "private.png").write_bytes(PNG)
    with servers.on_loopback(Gallery, paths=[]) as gallery:
        remote = {"type": "image_url", "image_url": {"url": f"{gallery.url}/a.png"}}
        with pytest.raises(openai.BadRequestError, match="--media-hosts"):
            chat(client, remote)
        assert gallery.paths == []
        listed = workbench.serve(media_hosts=gallery.url.removeprefix("http://"))
        assert workbench.serve() is listed
        with listed.client() as client:
            assert chat(client, remote).choices[0].message.content == answers[0]
            for url, message in [
                (path.as_uri(), "local file"),
                (str(path), "local file"),
                (url_of(PNG[:-99]), "damaged"),
            ]:
                with pytest.raises(openai.BadRequestError, match=message):
                    chat(client, {"type": "image_url", "image_url": {"url": url}}, stream=True)
    with pytest.raises(InputError, match="is no host"):
        workbench.serve(media_hosts="*")


def test_a_table_takes_images_in_any_form_and_its_checkpoint_follows_their_content(model, answers, tmp_path):
    paths = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed in range(2):
        noise(seed).save(paths[seed])
    table = pd.DataFrame({"file": list(map(str, paths)), "photo": [noise(2), None, PNG], "ask": "Well?"})
    by_object = model.map(table, "{photo}{ask}", **BRIEF)
    assert by_object.answer[[0, 2]].tolist() == [answers[2], answers[0]]
    assert by_object.error[1] == "photo has no value."
    assert model.map([np.array(noise(1))], "{item}Well?", **BRIEF).answer[0] == answers[1]

    options = {"images": "file", "checkpoint": tmp_path / "rows.db", **BRIEF}
    by_path = model.map(table, "Well?", **options)
    assert by_path.answer[:2].tolist() == answers[:2]
    assert "2.png cannot be used" in by_path.error[2]
    noise(2).save(paths[0])
    num_requests = len(model.requests())
    assert model.map(table, "Well?", **options).answer[:2].tolist() == [answers[2], answers[1]]
    assert len(model.requests()) == num_requests + 1
    with pytest.raises(InputError, match=r"images names columns, and 'fiel' is none. Did you mean file"):
        model.map(table, "{ask}", images="fiel")


def attach(panel, name, file, piece_bytes=2000):
    for offset in range(0, len(file), piece_bytes):
        piece = base64.b64encode(file[offset : offset + piece_bytes]).decode()
        state = command(panel, "attach", upload=name, name=name, size=len(file), offset=offset, piece=piece)
    return state


def test_a_chat_keeps_its_images_through_editing_saving_and_loading(model, answers, panels, tmp_path):
    panels.append(panel := workbench.chat(images=noise(1), **BRIEF))
    assert "notes.txt is neither an image nor a video" in attach(panel, "notes.txt", b"Hi")["problem"]
    tray = attach(panel, "second.png", PNG)["tray"]
    assert [item["name"] for item in tray] == ["image", "second.png"]
    state = command(panel, "send", text="Well?")
    assert state["tray"] == []
    command(panel, "resend", exchange=state["exchanges"][0], text="Well?", without=[tray[0]["id"]])
    eventually(lambda: not panel._updates.state["busy"])
    assert panel.messages == [
        {"role": "user", "content": [part_of(IMAGE), QUESTION]},
        {"role": "assistant", "content": answers[0]},
    ]
    assert '<img src="data:image/jpeg' in panel._static()["text/html"]

    panel.save(path := tmp_path / "chat.json")
    panels.append(loaded := workbench.chat(load=path))
    [exchange] = command(loaded, "watch", watching=True)["exchanges"]
    assert loaded.messages == panel.messages
    assert loaded._updates.state[f"exchange:{exchange}"]["question"] == "Well?"
    command(loaded, "resend", exchange=exchange, text="Well?")
    eventually(lambda: not loaded._updates.state["busy"])
    assert loaded.messages == panel.messages


def test_the_inspector_branches_with_the_image_in_view(model, panels):
    panels.append(panel := workbench.inspect("Well?", images=noise(1), max_tokens=6, ignore_eos=True))
    branches = panel._branches
    root = eventually(lambda: branches.current.ending and branches.current)
    command(panel, "branch", position=2, rank=1, **{"from": 0})
    branch = eventually(lambda: branches.current is not root and branches.current.ending and branches.current)
    assert branch.ending == "length"
    assert branch.usage.cached_tokens > 80  # which the tokens without their image would not find


def test_the_dashboard_tells_two_images_apart(model, answers, panels):
    for seed in (11, 12):
        model.ask("A question that is asked of both.", images=noise(seed), max_tokens=1)
    panels.append(panel := workbench.dashboard("vision", request=int(model.requests().number.iloc[-1])))
    state = command(panel, "watch", watching=True)
    assert dict(state["prompt"]["parts"])["differs"].startswith("[image ")
    assert "encoding" in dict(state["request"]["seconds"])


def test_magics_take_files_variables_and_columns(vision_folder, tiny_folder, answers, tmp_path):
    (path := tmp_path / "an image.png").write_bytes(PNG)
    with Kernel() as kernel:
        kernel.ok(f"""
%load_ext workbench
import pandas as pd
from tests.support.drawing import noise
%llm launch {vision_folder} --in-kernel --processor-kwargs '{{"do_image_splitting": true}}'
%llm launch {tiny_folder} --in-kernel
photo, table = noise(1), pd.DataFrame({{"file": [{str(path)!r}]}})
by_file = %llm ask --max-tokens 12 --image '{path}' Well?
by_name = %llm ask --max-tokens 12 --image photo Well?
both = %llm ask --max-tokens 1 --image {{photo}} --images '{path}' Well?
rows = %llm ask --max-tokens 12 --over table --image file Well?
sides = %llm compare --max-tokens 12 --vary 'image={path},{{photo}}' Well?
""")
        assert kernel.value("by_file.text, by_name.text, rows.answer[0]") == (
            answers[0],
            answers[1],
            answers[0],
        )
        assert kernel.value("sides.text.tolist()") == answers[:2]
        assert kernel.value("both.usage.prompt_tokens - by_file.usage.prompt_tokens") > 80
        assert "--image photo" in kernel.run("%llm ask What is {photo}?").error


def test_an_attached_workbench_sees_the_same(model, answers, endpoint, launch):
    remote = workbench.attach(endpoint.url, model="vision", name="remote", api_key=endpoint.api_key)
    assert remote.ask("Well?", images=noise(2), **BRIEF).text == answers[2]


def test_a_checkpoint_does_not_answer_for_a_model_that_sees_otherwise(model, launch, vision_folder, tmp_path):
    options = {"checkpoint": tmp_path / "rows.db", **BRIEF}
    model.map([noise(0)], "{item}Well?", **options)
    for settings, num_asked in (({}, 0), ({"processor_kwargs": {"do_image_splitting": False}}, 1)):
        other = launch(vision_folder, name="other", **settings)
        other.map([noise(0)], "{item}Well?", **options)
        assert (other.requests().origin == "map").sum() == num_asked
