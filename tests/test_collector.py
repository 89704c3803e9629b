import gc

from nautilus.collector import without_collection


def test_the_collector_is_left_as_it_was_found():
    with without_collection():
        with without_collection():
            pass
        assert not gc.isenabled()
    assert gc.isenabled()
