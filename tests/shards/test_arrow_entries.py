from seqloader.shards.cache import Cache
from tests.shards.files import bytes_in


def test_an_entry_may_grow_and_shrink_as_it_is_written(tmp_path):
    def make(create):
        create(100).write(b"a" * 100)
        create(900).write(b"b" * 500)
        assert bytes_in(tmp_path) <= 1000
        create(600)

    cache = Cache(tmp_path, 1000)
    cache.update("1" * 32 + ".block", lambda _: bytes(500))
    assert bytes(cache.get(name := "0" * 32 + ".block", make)) == b"a" * 100 + b"b" * 500
    assert len(Cache(tmp_path, 1000).read(name)) == 600
