"""The package as users install it: its imports, its plug-ins and its types."""

import ast
import os
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

import pinproto

from .support import ROOT, run, run_python

# A module imports only from its own layer and those before it.
LAYERS = [
    "_compat _devices protocols fields",
    "_tree extend",
    "_transfer",
    "_ops",
    "_pipeline _transport",
    "_loader nodes testing __init__ _adapters",
    "frameworks",
]
LAYER_OF = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
# The registry loads an adapter by name when it first meets that library's classes.
ALLOWED = {("pinproto._tree.plugins", "_adapters")}


def imported_names(source, package):
    """Each dotted name that `source` imports, anywhere in it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(
            r"\b(import_module|__import__)$", ast.unparse(node.func)
        ):
            name = node.args[0]
            start = name.values[0] if isinstance(name, ast.JoinedStr) else name
            # A name that is not spelled out could be anything.
            yield (
                resolve_name(start.value, package)
                if isinstance(start, ast.Constant)
                else "pinproto"
            )


def imports_from_above(source, module, package):
    """As `__init__` files are checked too, no chain of imports can lead upwards."""
    own = [*module.split("."), "__init__"][1]
    for name in imported_names(source, package):
        root, part = [*name.split("."), ""][:2]
        part = part if part in LAYER_OF else "__init__"
        if root == "pinproto" and LAYER_OF[part] > LAYER_OF[own] and (module, part) not in ALLOWED:
            yield name


def test_imports_follow_the_layers():
    for file in (ROOT / "pinproto").rglob("*.py"):
        *package, stem = file.relative_to(ROOT).with_suffix("").parts
        module = ".".join([*package, stem])
        assert not list(imports_from_above(file.read_text(), module, ".".join(package))), file


@pytest.mark.parametrize(
    "line",
    [
        "from .._ops.move import to",
        "from .. import _ops",
        "from .. import to",
        "import pinproto",
        "import pinproto._ops.move as move",
        "from pinproto._loader import loader",
        "def late(): from pinproto import prefetch",
        "importlib.import_module('.._ops', __package__)",
        "import_module(f'pinproto._adapters.{name}')",
        "__import__(name)",
    ],
)
def test_an_import_from_a_higher_layer_is_caught(line):
    assert list(imports_from_above(line, "pinproto._tree.walk", "pinproto._tree"))


def test_the_public_names():
    modules = "extend", "fields", "frameworks", "nodes", "protocols", "testing"
    public = {name for name in vars(pinproto) if name[0] != "_" and name not in modules}
    assert public - {"TYPE_CHECKING", "import_module"} == set(pinproto.__all__)
    assert not [name for name in pinproto.__all__ if ">>> " not in getattr(pinproto, name).__doc__]


def test_importing_and_moving_pull_in_nothing_else():
    run_python(
        """
        import sys, torch
        before = set(sys.modules)
        import pinproto
        pinproto.to({"x": [torch.ones(1)]}, "cpu")
        added = {name.partition(".")[0] for name in sys.modules.keys() - before}
        assert added - sys.stdlib_module_names == {"pinproto"}, added
        assert not [name for name in sys.modules if name.startswith("pinproto._adapters")]
        """,
        cuda=False,
    )


def install(folder, *sources):
    run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            folder,
            *sources,
        ]
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder outside the checkout, with pinproto, its stubs and the example plug-in installed."""
    install(
        folder := tmp_path_factory.mktemp("site"), ROOT, ROOT / "stubs", ROOT / "examples/plugin"
    )
    return folder


def outside(site, tmp_path):
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}


def test_an_installed_plug_in_loads_on_first_sight(site, tmp_path):
    assert (
        ".xyz  Tensor  float32[5, 3]  60 bytes  meta"
        in run([sys.executable, "-m", "pointsets"], **outside(site, tmp_path)).stdout
    )


def test_a_broken_plug_in_is_named_and_harms_no_other_type(site, tmp_path):
    info = tmp_path / "cracked-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: cracked\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[pinproto.adapters]\ncracked = cracked:set_up\n")
    (tmp_path / "cracked.py").write_text(
        "class Thing: pass\ndef set_up(): raise OSError('no luck')\n"
    )
    code = """
import sys, pytest, torch, pinproto, pointsets, cracked
assert pinproto.__file__.startswith(sys.argv[1]) and "pointsets._pinproto" not in sys.modules
for _ in range(2):
    with pytest.raises(ImportError, match="'cracked = cracked:set_up' of cracked.*no luck") as e:
        pinproto.to([cracked.Thing()], "meta")
    assert e.value.__notes__ == ["at batch[0]"]
    assert pinproto.to(pointsets.PointSet(torch.ones(1), ""), "meta").xyz.is_meta
pinproto.register(cracked.Thing)  # the user's way round it
pinproto.to(cracked.Thing(), "meta")
"""
    run([sys.executable, "-c", code, str(site)], **outside(site, tmp_path))


def test_mypy_accepts_right_uses_and_rejects_wrong_ones(site, tmp_path):
    source = (ROOT / "tests/typing_cases.py").read_text()
    (tmp_path / "cases.py").write_text(source)
    command = [sys.executable, "-m", "mypy", "--strict", "cases.py"]
    output = subprocess.run(
        command, capture_output=True, text=True, **outside(site, tmp_path)
    ).stdout
    wrong = {n for n, line in enumerate(source.splitlines(), 1) if line.endswith("# rejected")}
    assert set(map(int, re.findall(r"cases.py:(\d+): error", output))) == wrong, output


STUBBED = ["torchvision.tv_tensors", "torchvision.models.detection.image_list", "torchdata.nodes"]
STUBBED += ["torchrec.sparse.jagged_tensor"]


def test_the_stubs_match_the_real_packages(site, tmp_path):
    for module in STUBBED:
        pytest.importorskip(module)
    # No stub mentions these parts of torch, and reading them takes half of the time.
    unread = "_dynamo _export _functorch _inductor ao distributed export fx onnx testing"
    patterns = ",".join(f"torch.{name}.*" for name in unread.split())
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{patterns}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy.stubtest", "--ignore-missing-stub", *STUBBED]
    command += ["--mypy-config-file", "mypy.ini"]
    assert "Success" in run(command, **outside(site, tmp_path)).stdout
