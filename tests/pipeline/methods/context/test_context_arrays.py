from support.whole_arrays import assert_declared_arrays_are_whole, assert_images_are_decoded


def test_xarray_gives_every_declared_array(discovered):
    absent = assert_declared_arrays_are_whole(discovered)
    assert all(name.startswith("unread") or "token" in name for name in absent)
    assert_images_are_decoded(discovered)
