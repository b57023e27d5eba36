import json
import shutil
from types import SimpleNamespace

import pytest

from bringup.errors import InputError
from bringup.runtime.checkpoint import encode
from bringup.runtime.checkpoint.convert import JOURNAL
from tests.checkpoints import MIXED, MXFP4, contents, converted


def run(granite, output, formats=MIXED, **options):
    return converted(granite.fused, output, formats, shard_bytes=100_000, **options)


@pytest.fixture(scope="module")
def whole(granite, tmp_path_factory):
    return run(granite, tmp_path_factory.mktemp("whole"))


def watch(monkeypatch, fail_in=None):
    """The shards that are written to. One can fail, after some of its weights."""
    written, write = [], encode.Encoder.write

    def watched(self, path, moves):
        written.append(path.name)
        if written.count(fail_in) > 1:
            raise KeyboardInterrupt
        return write(self, path, moves)

    monkeypatch.setattr(encode.Encoder, "write", watched)
    return written


@pytest.mark.parametrize("stop", [0, 3, -1])
def test_it_resumes_at_the_first_unfinished_shard(granite, whole, tmp_path, monkeypatch, stop):
    shards = sorted(whole.glob("*.safetensors"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch(patch, fail_in=shards[stop].name)
        run(granite, tmp_path)
    assert not (tmp_path / "config.json").exists()  # so nothing takes it for a checkpoint

    room = sum(shard.stat().st_size for shard in shards[stop:]) + 10_000
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=room))
    written = watch(monkeypatch)
    run(granite, tmp_path)
    assert sorted(set(written)) == [shard.name for shard in shards[stop:]]
    assert contents(tmp_path) == contents(whole)
    assert (tmp_path / JOURNAL).read_bytes() == (whole / JOURNAL).read_bytes()


def test_a_shard_that_was_lost_or_cut_is_written_again(granite, whole, tmp_path, monkeypatch):
    output = shutil.copytree(whole, tmp_path / "copy")
    _, lost, cut, *_ = sorted(output.glob("*.safetensors"))
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:-1])
    written = watch(monkeypatch)
    assert contents(run(granite, output)) == contents(whole)
    assert set(written) == {lost.name, cut.name}


def test_another_conversion_is_never_continued(granite, whole, tmp_path):
    output = shutil.copytree(whole, tmp_path / "copy")
    for options in ({"formats": MXFP4}, {"by_error": False}):
        with pytest.raises(InputError, match="nor an earlier try"):
            run(granite, output, **options)
    with pytest.raises(InputError, match="nor an earlier try"):
        converted(output, output, MIXED, shard_bytes=100_000)
    journal = json.loads((output / JOURNAL).read_text())
    (output / JOURNAL).write_text(json.dumps(journal | {"version": 2}))
    with pytest.raises(InputError, match="nor an earlier try"):
        run(granite, output)
    assert contents(output) == contents(whole)
