import subprocess

import pytest
from conftest import ROOT


def check(tmp_path, root, a, b):
    (tmp_path / "b").mkdir()
    for name, text in {"lib.rs": "mod a;\nmod b;\n" + root, "a.rs": a, "b/inner.rs": b}.items():
        (tmp_path / name).write_text(text)
    return subprocess.run([ROOT / "scripts/check-imports", tmp_path], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("root", "b"),
    [
        ("", "use crate::a::A;"),
        ("", "use super::super::a::A;"),
        ("pub use a::A;", "use crate::{b::{C, D}, A};"),
        ("use a::A;\npub struct Root(A);", "fn f(_: crate::Root) {}"),
    ],
)
def test_an_import_cycle_is_reported(tmp_path, root, b):
    result = check(tmp_path, root, "use crate::b::B;", b)
    assert result.returncode == 1
    assert "a imports b" in result.stderr


def test_imports_in_comments_and_unit_tests_are_ignored(tmp_path):
    b = "/// See [`crate::a::A`].\nuse super::B;\n#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}"
    assert check(tmp_path, "", "use crate::b::B;", b).returncode == 0
