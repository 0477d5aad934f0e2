import pickle

import pytest
import torch

import pinproto

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["BatchEncoding", "BatchFeature"])
@pytest.mark.parametrize("prepare", [lambda batch: batch, lambda b: pickle.loads(pickle.dumps(b))])
def test_encodings_and_features(name, prepare, conforms):
    items = {
        "ids": torch.arange(3),
        "data": [torch.rand(2), {"deep": torch.rand(1)}],
        "text": ["a"],
    }
    example = prepare(getattr(transformers, name)(items))
    conforms(example)
    moved = pinproto.to(example, "meta", skip="data")
    assert moved.ids.is_meta and moved["data"][0].is_cpu


def test_a_fast_tokenizers_output_keeps_its_offsets():
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    encoded = transformers.PreTrainedTokenizerFast(tokenizer_object=core)(
        "a b", return_tensors="pt"
    )
    moved = pinproto.to(encoded, "meta")
    assert moved.input_ids.is_meta and moved.word_ids() == [0, 1]


def test_model_output_needs_no_adapter(conforms):
    from transformers.modeling_outputs import CausalLMOutput

    example = CausalLMOutput(logits=torch.rand(2), hidden_states=(torch.rand(2),))
    conforms(example)
    moved = pinproto.to(example, "meta")
    assert moved.hidden_states is moved["hidden_states"] and moved[0].is_meta


def states(device="cpu", dtype=torch.float):
    return [torch.ones(1, 2, 3, 4, device=device, dtype=dtype)] * 2


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_moved_cache_goes_on_without_touching_its_source(kind, conforms):
    config = transformers.LlamaConfig(num_hidden_layers=2)
    if kind == "static":
        cache = transformers.StaticCache(config=config, max_cache_len=8)
    else:
        cache = transformers.DynamicCache(config=config)
    cache.update(*states(), 0)
    conforms(cache)
    moved = pinproto.to(cache, "meta", dtype=torch.half)
    assert moved.layers[0].device.type == "meta"
    for layer in 0, 1:
        keys, _ = moved.update(*states("meta", torch.half), layer)
        assert keys.is_meta and keys.dtype == torch.half
    assert cache.get_seq_length() == 3 and not cache.layers[1].is_initialized


def test_an_encoder_decoder_cache():
    cache = transformers.EncoderDecoderCache(*(transformers.DynamicCache() for _ in range(2)))
    cache.self_attention_cache.update(*states(), 0)
    moved = pinproto.to(cache, "meta")
    moved.cross_attention_cache.update(*states("meta"), 0)
    assert moved.self_attention_cache.layers[0].keys.is_meta
    assert not cache.cross_attention_cache.layers
