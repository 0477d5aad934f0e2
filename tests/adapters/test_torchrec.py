import pytest
import torch

import pinproto

jagged = pytest.importorskip("torchrec.sparse.jagged_tensor")
LENGTHS = torch.tensor([1, 1, 1, 2])


def keyed(**options):
    return jagged.KeyedJaggedTensor(["a", "b"], torch.arange(5), torch.rand(5), LENGTHS, **options)


def test_jagged_tensor(conforms):
    conforms(jagged.JaggedTensor(torch.rand(5), torch.rand(5), LENGTHS))


def test_keyed_jagged_tensor(conforms):
    conforms(keyed().sync())


def test_variable_strides_stay_on_the_host_and_inverse_indices_move(conforms):
    example = keyed(
        stride_per_key_per_rank=[[3], [1]], inverse_indices=(["a", "b"], torch.zeros(2, 3).long())
    )
    conforms(example, host="_stride_per_key_per_rank")
    moved = pinproto.to(example, "meta")
    assert moved.stride_per_key_per_rank() == [[3], [1]]
    assert moved.inverse_indices()[1].is_meta and moved.lengths().is_meta


def test_keyed_tensor(conforms):
    example = jagged.KeyedTensor(["a", "b"], [1, 2], torch.rand(3, 4), key_dim=0)
    conforms(example)
    assert pinproto.to(example, "meta")["b"].shape == (2, 4)


def test_the_input_keeps_its_cache_and_the_result_has_none():
    example = keyed()
    cached = example.to_dict()
    assert pinproto.to(example, "meta")._jt_dict is None and example.to_dict() is cached


def test_only_the_weights_are_cast_as_with_its_own_to():
    example = jagged.KeyedJaggedTensor(["a", "b"], torch.rand(5), torch.rand(5), LENGTHS)
    cpu = torch.device("cpu")
    for moved in pinproto.to(example, cpu, dtype=torch.half), example.to(cpu, dtype=torch.half):
        assert (moved.values().dtype, moved.weights().dtype) == (torch.float, torch.half)


def test_copy_into_refuses_to_leave_cached_lengths_stale():
    target = keyed().sync()
    source = jagged.KeyedJaggedTensor(["a", "b"], torch.arange(5), torch.rand(5), LENGTHS.flip(0))
    with pytest.raises(ValueError, match="_length_per_key"):
        pinproto.copy_into(target, source.sync())


def test_copy_into_refuses_to_leave_cached_features_stale():
    def with_lengths(*lengths):
        return jagged.KeyedJaggedTensor(["a", "b"], torch.arange(6), None, torch.tensor(lengths))

    target, source = with_lengths(1, 2, 2, 1), with_lengths(2, 1, 1, 2).sync()
    target.to_dict()
    with pytest.raises(ValueError, match=r"batch\._jt_dict"):
        pinproto.copy_into(target, source)
    target = pinproto.map_tensors(lambda tensor: tensor, target)
    pinproto.copy_into(target, source)
    assert target["a"].offsets().tolist() == [0, 2, 3]
