import hashlib
import json
import os
import time

import pytest

from bringup.errors import InputError
from bringup.pipeline.store import LARGE_FILE, MANIFEST, VERSION, Manifest, Store


def publish(result):
    (result.begin() / "weights").write_text("1234")
    assert result.read() is None
    result.publish(Manifest({"score": 0.5}, 2.0, {}))


def test_a_damaged_result_is_made_again(tmp_path):
    result = Store(tmp_path).result("stage", "key")
    for damaged in ("weights", MANIFEST):
        publish(result)
        assert result.read().metrics == {"score": 0.5}
        (result.dir / damaged).write_text("12")
        assert result.read() is None


def test_a_newer_manifest_is_refused(tmp_path):
    publish(result := Store(tmp_path).result("stage", "key"))
    (result.dir / MANIFEST).write_text(json.dumps({"version": VERSION + 1}))
    with pytest.raises(InputError, match="newer"):
        result.read()


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    file, store = tmp_path / "shard", Store(tmp_path / "work")
    file.write_bytes(b"a" * LARGE_FILE)
    before, stat = store.content(file), file.stat()
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert store.content(file) == before
    time.sleep(0.02)  # a tick of the file system's clock
    file.write_bytes(b"b" * LARGE_FILE)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert store.content(file) == hashlib.sha256(b"b" * LARGE_FILE).hexdigest()


@pytest.mark.parametrize("resumable", [False, True])
def test_only_a_resumable_result_keeps_a_failed_attempt(tmp_path, resumable):
    result = Store(tmp_path).result("stage", "key", resumable)
    (result.begin() / "shard").touch()
    result.discard()
    assert result.read() is None
    assert (result.begin() / "shard").exists() == resumable


def test_a_check_is_remembered_only_once_it_has_passed(tmp_path):
    calls = []
    with pytest.raises(ZeroDivisionError):
        Store(tmp_path).once("name", lambda: 1 / 0)
    for store in (Store(tmp_path, read_only=True), Store(tmp_path), Store(tmp_path)):
        store.once("name", lambda: calls.append(1))
    assert len(calls) == 2
