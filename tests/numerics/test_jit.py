import runpy

import pytest

KERNEL = "from fedpriv.numerics.jit import kernel\n@kernel\ndef triple(x):\n    return 3 * x\n"
DAMAGE = {
    "empty": lambda raw: b"",
    "cut": lambda raw: raw[: len(raw) // 2],
    "zeroed": lambda raw: raw[:-200] + bytes(min(len(raw), 100)) + raw[-100:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path, monkeypatch, suffix, damage):
    def loaded_from_disk():
        triple = runpy.run_path(str(tmp_path / "kernels.py"), run_name="math")["triple"]
        assert triple(2) == 6
        return bool(triple.stats.cache_hits)

    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "kernels.py").write_text(KERNEL)
    assert not loaded_from_disk()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [loaded_from_disk(), loaded_from_disk()] == [False, True]
