"""Unchanged models of the transformers library, small and with random weights."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*falls back")]

SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(autouse=True)
def _nothing_falls_back(logged):
    yield
    assert not logged()


def compiled(model):
    return torch.compile(model, backend="mlir_rl", options={"threads": 1})


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.06)])
def test_bert_with_a_mask_at_three_lengths(dtype, tolerance):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=100, **SIZES)).eval().to(dtype)
    fast = compiled(model)
    for length in (9, 16, 23):
        mask = (torch.arange(length) < torch.tensor([[length], [5]])).long()
        inputs = {"input_ids": torch.randint(100, (2, length)), "attention_mask": mask}
        assert_close(dict(fast(**inputs)), dict(model(**inputs)), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "config",
    [
        transformers.ViTConfig(image_size=32, patch_size=8, **SIZES),
        transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1]),
    ],
    ids=["vit", "resnet"],
)
def test_an_image_classifier(config):
    model, image = transformers.AutoModelForImageClassification.from_config(config).eval(), torch.randn(2, 3, 32, 32)
    assert_close(compiled(model)(pixel_values=image).logits, model(pixel_values=image).logits)


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_an_lstm(allow_rnn):
    model, x = torch.nn.LSTM(8, 12, 2, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        assert_close(compiled(model)(x), model(x))


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(vocab_size=200, n_embd=48, n_layer=2, n_head=4, initializer_range=0.3),
        transformers.LlamaConfig(vocab_size=200, num_key_value_heads=2, initializer_range=0.3, **SIZES),
    ],
    ids=["gpt2", "llama"],
)
def test_greedy_generation_with_a_static_cache(config):
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    fast = copy.deepcopy(model)
    fast.forward = compiled(fast.forward)
    settings = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": "static"}
    for prompt in torch.randint(3, 200, (2, 1, 6)):
        got, expected = (each.generate(prompt, pad_token_id=0, **settings) for each in (fast, model))
        assert got.tolist() == expected.tolist()
        assert len(set(got[0, 6:].tolist())) > 3
