from support.whole_arrays import assert_declared_arrays_are_whole, assert_images_are_decoded


def test_xarray_gives_every_declared_array(discovered):
    assert all(name.startswith("unread") for name in assert_declared_arrays_are_whole(discovered))
    assert_images_are_decoded(discovered)
