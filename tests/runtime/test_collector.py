import gc

import pytest

from bringup.runtime.collector import rare_collections


def test_older_objects_are_not_scanned_and_the_collector_is_left_as_it_was():
    older, thresholds = [[]], gc.get_threshold()

    def is_scanned():
        return any(each is older for each in gc.get_objects())

    with pytest.raises(KeyError), rare_collections():
        assert not is_scanned() and gc.get_threshold()[0] > thresholds[0]
        raise KeyError
    assert is_scanned() and gc.get_threshold() == thresholds
