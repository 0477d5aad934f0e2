"""Rule 3: one order decides how a type is handled."""

import dataclasses
import functools
import gc
import re
import sys
import threading
import types
import warnings
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch

import pinproto
from pinproto._tree import hidden
from pinproto._tree.registration import Hooks, Rank, Registration
from pinproto._tree.registry import REGISTRY, Registry

X = torch.ones(2)
META = torch.device("meta")


def box(**namespace):
    """An object of a new class that holds a tensor and has these methods."""
    obj = type("Box", (), namespace)()
    obj.x = X
    return obj


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (lambda self, device: (device,), (META,)),
        (lambda self, d: (d,), (META,)),
        (lambda self, target_device, /: (target_device,), (META,)),
        (lambda self, *, device: (device,), (META,)),
        (lambda self, device, non_blocking: (device, non_blocking), (META, False)),
        (lambda self, x, non_blocking=True: (x, non_blocking), (META, False)),
        (lambda self, dtype=None, device=None: (dtype, device), (torch.half, META)),
        (lambda self, *args, **kwargs: (args, kwargs), ((META,), {})),
        (lambda self, **kwargs: kwargs, {"device": META}),
    ],
)
def test_own_to_gets_only_what_it_names(method, expected):
    assert pinproto.to(box(to=method), "meta", dtype=torch.half, non_blocking=True) == expected


def test_own_default_dtype_stands_when_none_is_asked_for():
    assert pinproto.to(box(to=lambda self, device, dtype="own": dtype), "meta") == "own"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "told"),
    [
        (lambda self: [], False),
        (lambda self, num_threads=None: [num_threads] if num_threads else [], False),
        (lambda self, *args, **kwargs: [*args, *kwargs], False),
        (lambda self, threads=0, device=None: [device], True),
        (lambda self, device, /: [device], True),
    ],
)
def test_own_pin_memory_is_told_the_device_if_it_asks(method, told):
    assert pinproto.pin_memory(box(pin_memory=method)) == [torch.device("cuda:0")] * told


def test_own_pin_memory_is_not_called_for_other_targets():
    obj = box(pin_memory=lambda self: pytest.fail("called"))
    assert pinproto.pin_memory([obj], "cpu")[0] is obj


def never(self, target: float):
    pytest.fail("called")


@pytest.mark.parametrize(
    "to",
    [
        lambda self: 1 / 0,
        lambda self, dtype: 1 / 0,
        property(never),
        functools.cached_property(never),
        staticmethod(never),
        "a",
    ],
)
def test_a_to_that_is_not_about_devices_is_not_called(to):
    cls = dataclasses.make_dataclass("Length", ["x"], namespace={"to": to})
    assert pinproto.to(cls(X), "meta").x.is_meta


def test_a_class_object_passes_through():
    assert pinproto.to([X, torch.nn.Linear], "meta")[1] is torch.nn.Linear


def test_a_module_is_moved_by_its_own_method():
    module = torch.nn.Linear(1, 1)
    assert pinproto.to({"m": module}, "meta")["m"] is module and module.weight.is_meta


@pytest.mark.parametrize(
    "call", [lambda obj: obj.to(META), lambda obj: pinproto.to([obj], META)[0]]
)
@pytest.mark.parametrize("base", [object, pinproto.Movable])
def test_a_method_that_hands_itself_back_runs_once(call, base):
    class Counted(base):
        x, calls = None, 0

        def to(self, device):
            moved = pinproto.to(self, device) if base is object else super().to(device)
            moved.calls += 1
            return moved

    obj = Counted()
    obj.x, obj.inner = X, Counted()
    obj.inner.x = X
    moved = call(obj)
    assert moved.inner.x.is_meta and (moved.calls, moved.inner.calls, obj.calls) == (1, 1, 0)


def test_a_method_under_another_name_does_not_recurse_for_ever():
    assert pinproto.to(
        box(to=lambda self, device: pinproto.to([self], device)[0]), "meta"
    ).x.is_meta


def test_a_helper_named_to_is_not_mistaken_for_the_method():
    def to(batch, device):
        return pinproto.to(batch, device)

    assert to(box(to=lambda self, device: "own"), "meta") == "own"


def test_the_mro_is_read_class_by_class():
    class Base:
        def to(self, device):
            return "base"

    @pinproto.register(split=vars, join=lambda obj, parts: "adapter")
    class Registered(Base):
        def to(self, device):
            return "registered"

    class Inherits(Registered):
        pass

    class Overrides(Registered):
        def to(self, device):
            return "own"

    objects = [Base(), Registered(), Inherits(), Overrides()]
    for obj in objects:
        obj.x = X
    assert pinproto.to(objects, "meta") == ["base", "adapter", "adapter", "own"]


def test_an_unknown_holder_warns_once_with_the_path_and_the_fix():
    obj = box()
    obj.x = {"deep": [X]}
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            assert pinproto.to({"k": [obj, obj]}, "meta")["k"][0] is obj
    (warning,) = caught
    assert 'batch["k"][0].x["deep"][0]' in str(warning.message)
    assert "pinproto.register(Box)" in str(warning.message) and warning.filename == __file__
    pinproto.register(type(obj))
    assert pinproto.to(obj, "meta").x["deep"][0].is_meta


def test_an_unknown_object_without_tensors_is_silent():
    obj = box()
    obj.x, obj.me = [1], obj
    with warnings.catch_warnings(action="error"):
        assert pinproto.to([obj], "meta") == [obj]


@pytest.mark.parametrize("name", ["shelf._impl.Crate", "shelf.Crate"])
def test_a_dotted_name_imports_nothing_and_matches_later(name, monkeypatch):
    monkeypatch.setattr(REGISTRY, "registrations", REGISTRY.registrations)
    pinproto.register(name)
    assert "shelf" not in sys.modules
    crate = type("Crate", (), {"__module__": "shelf._impl"})()
    monkeypatch.setitem(sys.modules, "shelf", types.SimpleNamespace(Crate=type(crate)))
    crate.x = X
    assert pinproto.to(crate, "meta").x.is_meta


def test_the_protocols_are_runtime_checkable():
    for protocol in pinproto.SupportsTo, pinproto.SupportsPinMemory:
        assert isinstance(X, protocol) and isinstance(pinproto.Movable(), protocol)
        assert not isinstance([X], protocol)


def test_a_class_per_batch_is_not_kept_for_ever():
    first = box(to=lambda self, device: self)
    pinproto.to(first, "meta")
    reference = weakref.ref(type(first))
    del first
    for _ in range(4200):
        pinproto.to(type("Fresh", (dict,), {})(x=X), "cpu")
    gc.collect()
    assert reference() is None


def test_threads_may_register_and_move_at_once():
    results = []

    def work():
        for _ in range(30):
            obj = box()
            pinproto.register(type(obj))
            results.append(pinproto.to([obj], "meta")[0].x.is_meta)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.setswitchinterval(interval)
    assert results == [True] * 120


@pytest.mark.parametrize("hands_back", ["self", "parts", "options"])
def test_options_reach_through_an_own_to(hands_back):
    class Own(pinproto.Movable):
        def to(self, device):
            return super().to(device) if hands_back == "self" else pinproto.to(vars(self), device)

    class Names(pinproto.Movable):
        def to(self, device, dtype=None, skip=(), keep_sharing=False):
            return super().to(device, dtype=dtype, skip=skip, keep_sharing=keep_sharing)

    obj = Names() if hands_back == "options" else Own()
    obj.x = obj.y = obj.z = X
    moved = pinproto.to(obj, "meta", dtype=torch.half, skip="y", keep_sharing=True)
    moved = moved if hands_back == "parts" else vars(moved)
    assert moved["x"].dtype == torch.half and moved["y"] is X and moved["x"] is moved["z"]
    assert pinproto.to(X, "meta").dtype == torch.float


def test_a_cast_that_cannot_be_asked_for_warns():
    obj = box(to=lambda self, device: setattr(self, "x", self.x.to(device)))
    with pytest.warns(UserWarning, match="could not cast a Box to torch.float16"):
        pinproto.to(obj, "meta", dtype=torch.half)


@pytest.mark.gpu
def test_the_advice_never_replaces_a_working_to():
    with pytest.warns(UserWarning, match="give it a pin_memory"):
        pinproto.pin_memory(type("Net", (torch.nn.Linear,), {})(1, 1))


def test_a_tensor_behind_many_attributes_is_noticed():
    obj = type("Wide", (), {})()
    vars(obj).update({f"a{i}": i for i in range(99)}, x=X)
    with pytest.warns(UserWarning, match=r"batch\.x is a tensor"):
        pinproto.to(obj, "meta")


def test_a_to_that_names_no_device_is_called_only_if_there_are_tensors():
    obj = box(to=lambda self, accelerator: "called")
    assert pinproto.to([obj], "meta") == ["called"]
    obj.x = 3.0
    assert pinproto.to([X, obj], "meta")[1] is obj


def by_annotation(self, where: torch.device):
    return "called"


@pytest.mark.parametrize(
    "method",
    [
        by_annotation,
        lambda self, device: "called",
        lambda self, where, non_blocking=False: "called",
        lambda self, *args, **kwargs: "called",
    ],
)
def test_a_to_that_is_about_devices_is_called_even_without_tensors(method):
    assert pinproto.to([type("Empty", (), {"to": method})()], "meta") == ["called"]


def test_an_annotation_may_name_what_is_imported_only_for_type_checkers():
    annotation = "Missing" if sys.version_info >= (3, 14) else "'Missing'"
    namespace = {}
    exec(f"def to(self, device: {annotation}) -> {annotation}: return 'called'", namespace)
    assert pinproto.to(box(to=namespace["to"]), "meta") == "called"
    pinproto.register(type(box()), split=vars, join=namespace["to"])


@pytest.mark.gpu
def test_non_blocking_reaches_kwargs():
    obj = box(to=lambda self, *args, **kwargs: kwargs)
    assert pinproto.to(obj, "cuda", non_blocking=True) == {"non_blocking": True}


@pytest.mark.gpu
def test_an_object_that_has_only_to_is_pinned_through_its_attributes():
    obj = box(to=never)
    assert pinproto.pin_memory(obj).x.is_pinned() and obj.x is X


def test_movable_refuses_a_positional_dtype():
    with pytest.raises(TypeError, match="dtype by name"):
        pinproto.Movable().to("cpu", torch.half)


def test_one_warning_names_every_class_however_far_its_tensor_is():
    near, far = type("Near", (), {})(), type("Far", (), {})()
    near.x, far.rows = X, [[[i]] for i in range(99)] + [[X]]
    with pytest.warns(UserWarning) as caught:
        pinproto.to([near, far], "meta")
    (warning,) = caught
    assert "register(Near)" in str(warning.message) and "register(Far)" in str(warning.message)


def test_a_far_tensor_is_noticed_after_objects_that_held_none():
    obj = box()
    obj.x = [[[i]] for i in range(99)]
    pinproto.to(obj, "meta")
    obj.x[-1][0].append(X)
    with pytest.warns(UserWarning, match=r"batch\.x\[98\]\[0\]\[1\] is a tensor"):
        pinproto.to(obj, "meta")


def test_an_object_that_is_too_large_to_search_each_time_says_so_once():
    obj = box()
    obj.x = [[i] for i in range(3000)]
    pinproto.to({"dataset": obj}, "meta", skip="dataset")
    with pytest.warns(
        UserWarning, match=r'batch\["dataset"\] is a Box that refers to over'
    ) as caught:
        for _ in range(3):
            pinproto.to({"dataset": obj}, "meta")
    assert len(caught) == 1
    obj.near = X
    with pytest.warns(UserWarning, match=r"batch\.near is a tensor"):
        pinproto.to(obj, "meta")


@pytest.mark.parametrize(
    ("shape", "dtype", "path"),
    [(2, object, "[1]"), ((1, 2), object, "[(0, 1)]"), (2, [("a", object)], "[1][0]")],
)
def test_a_tensor_in_a_numpy_array_is_noticed(shape, dtype, path, monkeypatch):
    monkeypatch.setattr(hidden, "_hide_tensors", defaultdict(set))
    array = np.full(shape, None, dtype)
    batch = [np.ones(2)] * 20 + [array]
    assert pinproto.to(batch, "meta") is batch
    (array["a"] if array.dtype.names else array).reshape(-1)[1] = [X]
    with pytest.warns(UserWarning, match=re.escape(f"batch[20]{path}[0] is a tensor")):
        pinproto.to(batch, "meta")
    assert [part.path for part in pinproto.describe(batch).hidden] == [f"batch[20]{path}[0]"]


@pytest.mark.gpu
def test_record_stream_reaches_a_far_tensor():
    class Watched(torch.Tensor):
        def record_stream(self, stream):
            self.recorded = stream

    obj, tensor = box(), torch.ones(1, device="cuda").as_subclass(Watched)
    obj.x = [[i] for i in range(99)] + [[tensor]]
    pinproto.record_stream(obj, stream := torch.cuda.Stream())
    assert tensor.recorded is stream


def test_hooks_add_up_and_leave_the_parts_as_they_were():
    base = type(box())
    pinproto.register(base, split=vars, join=lambda obj, parts: "joined", select=never)
    pinproto.register(base, collate=len)
    derived = pinproto.register(type("Derived", (base,), {}), collate=list)()
    derived.x = X
    assert pinproto.to(derived, "meta") == "joined"
    hooks = REGISTRY.hooks(type(derived))
    assert (hooks.collate, hooks.select, hooks.concat) == (list, never, None)


def test_a_user_outranks_an_adapter_that_loads_later():
    registry = Registry()
    entries = [Registration(dict, None, None, Hooks(collate=hook)) for hook in (len, list)]
    registry.add(entries[0])
    registry._load(Rank.BUILT_IN, "library", lambda _: registry.add(entries[1]))
    assert registry.hooks(dict).collate is len
