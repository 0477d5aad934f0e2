"""Each supported type is batched as its own library would, or is refused with the fix."""

import pytest
import torch

from pinproto import DataLoader, collate, concat, microbatches, select, uncollate
from pinproto._ops.batching.laws import broken_laws
from pinproto.fields import Flat, Jagged, Pad, PerSample

from .support import assert_same

ones, rand, tensor = torch.ones, torch.rand, torch.tensor


def lawful(samples, fields=None, caches=()):
    assert not list(broken_laws(samples, fields, lambda path: path.endswith(caches)))
    return collate(samples, fields)


def test_tv_tensors():
    tv = pytest.importorskip("torchvision.tv_tensors")
    flip = pytest.importorskip("torchvision.transforms.v2").RandomHorizontalFlip(1)

    def boxes(count, size=(4, 6)):
        return tv.BoundingBoxes([[0, 0, 1, 1]] * count, format="XYXY", canvas_size=size)

    samples = [
        {"image": tv.Image(rand(3, 4, 6)), "mask": tv.Mask(ones(n, 4, 6)), "boxes": boxes(n)}
        for n in (1, 2, 3)
    ]
    for policy in Pad(lengths="n"), Flat(offsets="n"), PerSample():
        fields = {"mask": policy, "boxes": policy}
        assert_same(uncollate(lawful(samples, fields), fields), samples)
    fields = {"mask": PerSample(), "boxes": Flat()}
    flipped = flip(collate(samples, fields))
    assert type(flipped["image"]) is tv.Image and flipped["boxes"][0].tolist() == [5, 0, 6, 1]
    assert lawful([boxes(1)] * 2).canvas_size == (4, 6)
    with pytest.raises(ValueError, match=r"canvas_size.*\(9, 9\) in sample 1.*'b': PerSample"):
        collate([{"b": boxes(1)}, {"b": boxes(1, (9, 9))}])
    with pytest.raises(TypeError, match="would lose that class"):
        collate([{"b": boxes(1)}], {"b": Jagged()})


def test_image_lists():
    cls = pytest.importorskip("torchvision.models.detection.image_list").ImageList
    picked = select(cls(rand(2, 3, 4, 4), [(4, 3), (2, 4)]), [1])
    assert picked.tensors.shape == (1, 3, 4, 4) and picked.image_sizes == [(2, 4)]


def test_graphs():
    pyg = pytest.importorskip("torch_geometric.data")

    def graph(n):
        return pyg.Data(rand(n, 2), tensor([[0], [n - 1]]), y=tensor([n]), name=str(n))

    def hetero(n):
        data = pyg.HeteroData(name=str(n))
        data["a"].x, data["b"].x = rand(n, 2), rand(2, 2)
        data["a", "to", "b"].edge_index = tensor([[n - 1], [1]])
        return data

    graphs = list(map(graph, (1, 2, 3)))
    batch = lawful(graphs)
    assert_same(batch.to_dict(), pyg.Batch.from_data_list(graphs).to_dict())
    assert select(batch, [2, 1]).edge_index.tolist() == [[0, 3], [2, 4]]
    mixed = lawful([{"g": hetero(n), "y": n} for n in (1, 2, 3)])
    assert microbatches(mixed, 2)[1]["g"]["a", "to", "b"].edge_index.tolist() == [[2], [1]]
    followed = pyg.Batch.from_data_list(graphs, follow_batch=["x"])
    assert select(followed, [1]).x_batch.tolist() == [0, 0]

    batch.scores = rand(6)
    with pytest.raises(ValueError, match="'scores' was set after"):
        uncollate(batch)
    with pytest.raises(TypeError, match="not a batch of graphs"):
        uncollate(graphs[0])
    graphs[1].extra = 1
    with pytest.raises(ValueError, match="graph 1 has 'extra', but graph 0 does not"):
        collate(graphs)


def test_tensordicts_and_tensorclasses():
    td = pytest.importorskip("tensordict")
    tv = pytest.importorskip("torchvision.tv_tensors")

    @td.tensorclass
    class Step:
        x: torch.Tensor
        name: str

    def sample(i):
        return td.TensorDict(x=ones(2) * i, inner={"image": tv.Image(rand(1, 2, 2))}, name=str(i))

    batch = lawful(list(map(sample, range(3))), caches="_is_initialized")
    assert batch.batch_size == (3,) and type(batch["inner", "image"]) is tv.Image
    assert [s["name"] for s in uncollate(concat(microbatches(batch, 2)))] == ["0", "1", "2"]
    steps = lawful([Step(ones(2) * i, str(i)) for i in range(3)], caches="_is_initialized")
    (step,) = uncollate(select(steps, [2]))
    assert (type(step), step.x.tolist(), step.name) == (Step, [2, 2], "2")
    lazy = td.lazy_stack([td.TensorDict(x=ones(n)) for n in (1, 2, 3)])
    assert [len(s["x"]) for s in uncollate(concat(microbatches(lazy, 2)))] == [1, 2, 3]

    with pytest.raises(ValueError, match="sample 1 has the key 'y'"):
        collate([td.TensorDict(x=ones(1)), td.TensorDict(x=ones(1), y=ones(1))])
    with pytest.raises(ValueError, match="set its batch_size"):
        uncollate(sample(0))
    with pytest.raises(TypeError, match="policy for 'x' cannot apply"):
        collate([sample(0)], {"x": Pad()})


def test_torchrec():
    rec = pytest.importorskip("torchrec.sparse.jagged_tensor")

    def keyed(a, b, keys="ab"):
        values = tensor(a + b, dtype=torch.int64)
        return rec.KeyedJaggedTensor(list(keys), values, values / 2, tensor([len(a), len(b)]))

    batch = lawful([keyed([1], [2, 3]), keyed([], [4]), keyed([5, 6], [])])
    assert [row.tolist() for row in batch["a"].to_dense()] == [[1], [], [5, 6]]
    picked = select(batch, [2, 0])
    assert picked.stride() == 2 and picked["b"].lengths().tolist() == [0, 2]
    assert picked.values().tolist() == (2 * picked.weights()).tolist() == [5, 6, 1, 2, 3]
    assert concat([select(batch, []), batch]).values().tolist() == batch.values().tolist()
    jagged = lawful([rec.JaggedTensor(ones(n), offsets=tensor([0, n])) for n in (1, 0, 2)])
    assert jagged.lengths().tolist() == [1, 0, 2]
    pooled = lawful([rec.KeyedTensor(["a", "b"], [1, 2], rand(1, 3)) for _ in range(3)])
    assert pooled["b"].shape == (3, 2)

    with pytest.raises(ValueError, match=r"keys \['b', 'a'\]"):
        collate([keyed([1], [2]), keyed([1], [2], "ba")])
    with pytest.raises(ValueError, match=r"batch of 3.*concat"):
        collate([batch])
    uneven = rec.KeyedJaggedTensor(
        ["a", "b"], ones(3), lengths=ones(3).int(), stride_per_key_per_rank=[[1], [2]]
    )
    with pytest.raises(TypeError, match="batch size for each key"):
        microbatches(uneven, 1)


def test_encodings():
    hf, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    texts = ["a", "b a b", "b b"]
    fields = {"input_ids": Pad(0, mask="attention_mask")}
    ours = lawful(list(map(tokenizer, texts)), fields)
    theirs = tokenizer(texts, padding=True, return_tensors="pt")
    assert type(ours) is hf.BatchEncoding and torch.equal(ours.input_ids, theirs.input_ids)
    assert torch.equal(ours.attention_mask.long(), theirs.attention_mask)
    for batch in ours, theirs, tokenizer(texts):
        assert select(batch, [1, 0]).tokens(0) == uncollate(batch)[1].tokens() == ["b", "a", "b"]
    features = lawful([hf.BatchFeature({"pixel_values": rand(3)}) for _ in range(3)])
    assert features.pixel_values.shape == (3, 3)


def test_model_outputs_and_caches():
    hf = pytest.importorskip("transformers")
    from transformers.modeling_outputs import CausalLMOutputWithPast as Output

    output = Output(logits=rand(3, 2), hidden_states=(rand(3, 4), rand(3, 4)))
    picked = select(output, [2])
    assert picked.logits is picked["logits"] and picked.loss is None
    assert_same(picked.hidden_states[1], output.hidden_states[1][2:])
    assert_same(concat(microbatches(output, 2)), output)
    assert_same(collate(uncollate(output)).logits, output.logits)
    cache = hf.DynamicCache()
    cache.update(rand(3, 1, 1, 1), rand(3, 1, 1, 1), 0)
    with pytest.raises(TypeError, match="is a DynamicCache"):
        uncollate(Output(logits=rand(3, 2), past_key_values=cache))


def test_block_masks_are_refused():
    from torch.nn.attention.flex_attention import BlockMask

    mask = BlockMask.from_kv_blocks(ones(2, 1, 1).int(), torch.zeros(2, 1, 1, 1).int())
    with pytest.raises(TypeError, match=r"BlockMask.*'mask': PerSample"):
        microbatches({"mask": mask}, 1)


def test_meta_tensors():
    monai = pytest.importorskip("monai")
    from torch.utils.data._utils.collate import default_collate_fn_map as table

    flip = monai.transforms.Flip(0)

    def scan(i):
        image = monai.data.MetaTensor(rand(1, 2, 2, 2), torch.eye(4) * (i + 1), {"file": str(i)})
        return flip(image) if i else image

    samples = list(map(scan, range(3)))
    try:
        ours, theirs = lawful(samples), monai.data.list_data_collate(samples)
        assert ours.is_batch and ours.meta["file"] == theirs.meta["file"]
        assert torch.equal(ours.affine, theirs.affine)
        for taken in monai.data.decollate_batch(ours)[2], uncollate(theirs)[2]:
            assert taken.meta["file"] == "2" and torch.equal(taken.affine, samples[2].affine)
            restored = flip.inverse(taken)
            assert torch.equal(restored.as_tensor(), samples[2].as_tensor().flip(1))
        samples[1].meta["extra"] = 1
        with pytest.raises(ValueError, match=r"extra.*present in sample 1"):
            collate(samples)
    finally:
        table.pop(monai.data.MetaTensor, None)
    with pytest.raises(TypeError, match="metadata of one sample"):
        uncollate(samples[0])


def test_data_elements():
    structures = pytest.importorskip("mmengine.structures")
    elements = [structures.InstanceData(boxes=rand(n, 4), metainfo={"id": n}) for n in (2, 2, 3)]
    batch = lawful([{"x": rand(2), "data": element} for element in elements])
    assert batch["data"] == elements and select(batch, [1])["data"][0] is elements[1]
    with pytest.raises(TypeError, match="InstanceData"):
        uncollate(elements[0])


def test_batches_keep_their_form_on_the_way_out_of_a_worker():
    monai, pyg = pytest.importorskip("monai"), pytest.importorskip("torch_geometric.data")
    samples = [
        {
            "scan": monai.data.MetaTensor(rand(1, 64, 64, 32), meta={"file": str(n)}),
            "graph": pyg.Data(rand(n, 2)),
            "a": rand(n * 40_000),
            "b": rand(n * 40_000),
        }
        for n in (1, 2)
    ]
    fields = {"a": Jagged(), "b": Jagged()}
    (batch,) = DataLoader(samples, 2, num_workers=1, fields=fields)
    second = uncollate(batch | {"sum": batch["a"] + batch["b"]}, fields)[1]
    assert torch.equal(second["sum"], samples[1]["a"] + samples[1]["b"])
    assert second["scan"].meta["file"] == "2" and torch.equal(second["scan"], samples[1]["scan"])
    assert torch.equal(second["graph"].x, samples[1]["graph"].x)


def test_a_meta_tensor_made_from_as_many_files_as_the_batch_has_samples():
    monai = pytest.importorskip("monai.data")
    files = [["a1", "a2"], ["b1", "b2"]]
    batch = collate([monai.MetaTensor(torch.ones(1), meta={"files": names}) for names in files])
    twice = concat([batch, select(batch, [1, 0])])
    assert [sample.meta["files"] for sample in uncollate(twice)] == files + files[::-1]


def test_a_librarys_own_batching_rounds_nothing():
    td, pyg = pytest.importorskip("tensordict"), pytest.importorskip("torch_geometric.data")
    for cls in td.TensorDict, pyg.Data:
        half = cls(x=torch.tensor([0.5]))
        assert collate([cls(x=torch.tensor([1])), half])["x"].flatten().tolist() == [1, 0.5]
        with pytest.raises(TypeError, match="do not combine without loss"):
            collate([cls(x=torch.tensor([2**24 + 1])), half])
