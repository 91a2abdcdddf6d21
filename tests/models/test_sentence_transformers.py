"""sentence-transformers is the yardstick for vectors and scores."""

import pytest
import torch
import transformers

from benchmarks.pooling import passages
from tests.support import EMBEDDER, RERANKER, tiny

pytestmark = pytest.mark.second_environment
TEXTS = [*passages(40), "", "  Spaces around. ", "ÜBER 東京 🙂 [SEP] <|im_end|>", "Long. " * 400]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def test_embeddings_match(launch, library):
    theirs = library.SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)
    assert abs(launch(EMBEDDER).embed(TEXTS, truncate=True) - theirs).max() < 1e-4


def test_scores_match(launch, library):
    ours, theirs = launch(RERANKER), library.CrossEncoder(RERANKER, device="cpu")
    for query, texts in (("How do bees make honey?", TEXTS), ("Why? " * 300, TEXTS[-2:])):
        scores = ours.rerank(query, texts, truncate=True).sort_index().score
        assert abs(scores - theirs.predict([(query, text) for text in texts])).max() < 1e-4


def save(folder, model_type, auto=transformers.AutoModel, **settings):
    sizes = tiny.FAMILIES["llama"][1] | {"max_position_embeddings": 66, "vocab_size": tiny.VOCAB_SIZE}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, pad_token_id=tiny.END, **sizes, **settings)
    auto.from_config(config).save_pretrained(folder)
    tokenizer = tiny.byte_tokenizer(template=None)
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.eos_token, 64
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "modes", "pools_prompt"),
    [
        ("bert", ("cls", "max", "mean_sqrt_len_tokens"), True),
        ("xlm-roberta", ("mean", "weightedmean", "cls"), False),
        ("mpnet", ("mean",), True),
        ("qwen3", ("lasttoken",), True),
        ("t5", ("mean",), True),
    ],
)
def test_every_pooling_with_prompts_and_a_dense_layer_matches(
    launch, library, tmp_path, model_type, modes, pools_prompt
):
    from sentence_transformers.sentence_transformer import modules

    chain = [
        modules.Transformer(save(tmp_path / "base", model_type)),
        modules.Pooling(48, modes, include_prompt=pools_prompt),
        modules.Dense(48 * len(modes), 16),
        *[modules.Normalize()] * pools_prompt,
    ]
    prompts = {"query": "Ask: ", "document": "Text: "}
    theirs = library.SentenceTransformer(
        modules=chain, prompts=prompts, default_prompt_name="document", device="cpu"
    )
    theirs.save(str(tmp_path / "whole"), create_model_card=False)
    ours, texts = launch(tmp_path / "whole"), ["a", "Two words", "Three more words", TEXTS[0]]
    for name in (None, "query"):
        assert (
            abs(
                ours.embed(texts, prompt_name=name, truncate=True) - theirs.encode(texts, prompt_name=name)
            ).max()
            < 1e-4
        )


@pytest.mark.parametrize("model_type", ["xlm-roberta", "qwen3"])
def test_a_cross_encoder_without_settings_gives_probabilities(launch, library, tmp_path, model_type):
    folder = save(tmp_path, model_type, transformers.AutoModelForSequenceClassification, num_labels=1)
    texts = ["a", "Two words", "Three more words"]
    theirs = library.CrossEncoder(folder, device="cpu").predict([("Why?", text) for text in texts])
    assert abs(launch(folder).rerank("Why?", texts).sort_index().score - theirs).max() < 1e-4
