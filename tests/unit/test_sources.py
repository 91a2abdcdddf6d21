"""How a model's source may be spelt."""

from tests.support import SMOL
from workbench.planning.sources import source


def test_home_and_hub_urls_are_understood(tmp_path, monkeypatch):
    (folder := tmp_path / "my modèl").mkdir()
    monkeypatch.setenv("HOME", str(folder.parent))
    assert source.normalize("~/my modèl") == str(folder)
    assert source.normalize(f"https://huggingface.co/{SMOL}/tree/main") == SMOL
    assert source.normalize(f"https://www.huggingface.co/{SMOL}/discussions#top") == SMOL
    page = "https://modelscope.cn/models/org/name/summary"
    assert (source.normalize(page), source.pasted_options(page)) == ("org/name", {"hub": "modelscope"})
