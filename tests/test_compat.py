"""What pinproto assumes of torch's private names, so that a new release fails here first."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from pinproto._compat import (
    batching,
    compiler,
    cuda,
    jagged,
    loading,
    pytree,
    sources,
    tensors,
    transfer,
)

from .support import GPU, run_python


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("clone", [transfer.clone_all, transfer._allocate_and_copy])
def test_flatten_unflatten_and_clone(device, clone):
    sources = [torch.rand(2, 3).to(device), torch.rand(()).to(device)]
    with transfer.moving_bytes():
        views = transfer.unflatten(transfer.flatten(sources), sources)
        copies = clone([views[0].t(), views[1]])
    assert views[0]._base is None and copies[0].stride() == (1, 3)
    assert torch.equal(copies[0].t(), sources[0]) and copies[1].untyped_storage().nbytes() == 4


def test_is_transforming():
    seen = []

    def note(x):
        seen.append(transfer.is_transforming())
        return x + 1

    note(x := torch.ones(1))
    torch.vmap(note)(x)
    torch.fx.experimental.proxy_tensor.make_fx(note)(x)
    with torch.autograd.forward_ad.dual_level():
        note(x)
    assert seen == [False, True, True, True]


def test_telling_subclasses_apart():
    class Hooked(torch.Tensor):
        __torch_function__ = classmethod(lambda *args, **kwargs: pytest.fail("called"))

    nested = torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    classes = type("Bare", (torch.Tensor,), {}), torch.nn.Parameter, Hooked, type(nested)
    assert list(map(tensors.intercepts_functions, classes)) == [False, False, True, True]
    assert list(map(tensors.is_wrapper_subclass, classes)) == [False, False, False, True]
    with tensors.ignoring_subclasses():
        made = tensors.make_subclass(Hooked, torch.ones(1), True)
        assert type(made) is Hooked and made._base is None and made.requires_grad


def test_sparse_components_of_an_uncoalesced_tensor():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1, 2], (1,), check_invariants=True)
    assert [part.tolist() for part in tensors.sparse_components(sparse)] == [[[0, 0]], [1, 2]]


def test_a_rebuilt_jagged_tensor_adds_to_its_source():
    source = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    new = jagged.jagged_like(source, jagged.jagged_values(source), source.offsets() + 0, None)
    assert (new + source).values().tolist() == [2, 2, 2]


def test_the_compiler_honours_both_marks():
    compiling = torch.compiler.is_dynamo_compiling
    for mark in compiler.outside_graph, compiler.constant_in_graph:
        marked = mark(lambda: compiling())
        step = torch.compile(lambda x, f: (x + 1, compiling(), f()), backend="eager")
        assert step(torch.ones(1), marked)[1:] == (True, False)
        torch.compiler.reset()


def test_a_collate_function_can_tell_who_calls_it():
    def ask(_):
        caller, batches = loading.caller_of_collate()
        return caller.name, batches

    assert ask([]) == ("OTHER", True)
    assert list(DataLoader([0], None, collate_fn=ask)) == [("FETCHER", False)]
    in_worker = DataLoader([0], num_workers=1, collate_fn=ask, multiprocessing_context="fork")
    assert list(in_worker) == [("WORKER_LOOP", True)]


def test_tables():
    assert loading.collate_with([{"x": torch.ones(1)}], lambda batch, **_: "ours") == {"x": "ours"}
    assert default_collate([torch.ones(1)]).shape == (1, 1)
    assert pytree.PYTREE_NODES[list].flatten_fn([1]) == ([1], None)


def test_no_default_stands_in_for_a_missing_name():
    assert cuda.forked_after_cuda is torch.cuda._is_in_bad_fork
    assert batching.COLLATE_TABLE[torch.Tensor]
    assert not any(map(batching.added_table_entry, (torch.Tensor, int, float, str, bytes)))
    assert tensors._sent is torch.multiprocessing.reductions.shared_cache
    assert sources.is_one_pass_of_workers(iter(DataLoader([0], num_workers=1)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert loading.is_profiling()


def test_missing_names_cost_their_features_and_not_the_import():
    run_python(
        """
        import sys, pytest, torch, torch._compile, torch._dynamo

        del torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors
        del torch._foreach_copy_, torch._C.DisableTorchFunctionSubclass
        del torch._compile._disable_dynamo, torch.utils._pytree.SUPPORTED_NODES
        del torch.utils.data._utils
        for name in "", ".collate", ".worker":
            sys.modules[f"torch.utils.data._utils{name}"] = None
        import pinproto, pinproto._compat.workers

        batch = pinproto.collate([{"x": torch.ones(2)}] * 3)
        assert pinproto.to(batch, "meta")["x"].shape == (3, 2)
        pinproto.copy_into(batch, {"x": torch.zeros(3, 2)})
        assert not batch["x"].any()
        with pytest.raises(NotImplementedError, match="needs torch._C.DisableTorchFunctionSub"):
            pinproto.to(torch.nn.Parameter(torch.ones(1)), "meta")
        """,
        cuda=False,
    )
