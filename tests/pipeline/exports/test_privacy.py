"""No output tells where a picture was taken, or is more open than the file that it replaces."""

import io
import os
import stat
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms
from PIL.PngImagePlugin import PngInfo

import findling
from findling.pipeline.output.files import open_output
from support import samples
from support.command import findling_command
from support.made_store import File, Thing, write_store

PLACE = "51.4778N Greenwich"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encoded(picture, format, orientation=1, **options):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: PLACE}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.MakerNote: PLACE.encode()}
    picture.save(file, format, exif=exif.tobytes(), icc_profile=PROFILE, **options)
    return file.getvalue()


def segment(code, content):
    return bytes([0xFF, code]) + (len(content) + 2).to_bytes(2) + content


def located_files():
    pictures, place = [samples.picture(number)[0] for number in range(9)], PLACE.encode()
    text, preview = PngInfo(), encoded(pictures[0].resize((16, 12)), "JPEG")
    text.add_text("Location", PLACE)
    text.add_itxt("XML:com.adobe.xmp", PLACE)
    text.add(b"prIv", place, after_idat=True)
    plain = encoded(pictures[1], "JPEG", xmp=place, comment=place)
    extras = segment(0xED, b"Photoshop 3.0\0" + place) + segment(0xE0, b"JFXX\0\x10" + preview)
    extras += segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\6\1" + place)  # with a 6 × 1 thumbnail
    before, scan, after = encoded(pictures[2], "JPEG", progressive=True).rpartition(b"\xff\xda")
    return {
        "segments.jpg": plain[:2] + extras + place + plain[2:],
        "progressive.jpg": before + segment(0xFE, place) + scan + after,
        "trailer.jpg": encoded(pictures[3], "JPEG", restart_marker_rows=1) + place + preview,
        "several.jpg": encoded(pictures[4], "MPO", save_all=True, append_images=pictures[:1]),
        "rgb.jpg": encoded(pictures[5], "JPEG", keep_rgb=True),
        "text.png": encoded(pictures[6], "PNG", pnginfo=text) + encoded(pictures[0], "PNG"),
        "turned.jpg": encoded(pictures[7], "JPEG", 6, xmp=place, comment=place),
        "converted.webp": encoded(pictures[8], "WEBP", xmp=place),
    }


@pytest.fixture(scope="module")
def located(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("located")
    (folder / "source").mkdir()
    for name, data in located_files().items():
        assert PLACE.encode() in data
        (folder / "source" / name).write_bytes(data)
    findling.discover(folder / "source", folder / "store", settings=tiny, workers=0)
    return folder


def write(store, out, kind):
    if kind == "report":
        findling.report(store, out, min_score=0)
    else:
        findling.export(store, out, format=kind, min_score=0)


@pytest.mark.parametrize("kind", ["yolo", "voc", "cvat", "label-studio", "crops", "report"])
def test_no_output_holds_a_location(located, tmp_path, kind):
    write(located / "store", tmp_path / "out.zip", kind)
    if kind == "cvat":
        zipfile.ZipFile(tmp_path / "out.zip").extractall(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sum(path.suffix in (".jpg", ".png") for path in files) >= 8
    assert [path.name for path in files if PLACE.encode() in path.read_bytes()] == []


def test_the_pixels_and_their_colour_profile_are_untouched(located, tmp_path):
    findling.export(located / "store", tmp_path, format="yolo", val_fraction=0)
    for name in located_files().keys() - {"turned.jpg", "converted.webp"}:
        copy = Image.open(tmp_path / "images/train" / name)
        np.testing.assert_array_equal(copy, Image.open(located / "source" / name))
        assert copy.info["icc_profile"] == PROFILE
        assert not copy.getexif()


def test_metadata_is_kept_when_asked_for(located, tmp_path):
    options = ("--format=yolo", "--val-fraction=0", "--keep-metadata")
    assert findling_command("export", located / "store", tmp_path, *options).returncode == 0
    for name in ("segments.jpg", "text.png"):
        copy = tmp_path / "images/train" / name
        assert copy.read_bytes() == (located / "source" / name).read_bytes()


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {path: stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")}


def readable_by_others(folder):
    found = modes(folder)
    shut = {path for path, mode in found.items() if not mode & 0o077}
    return [path for path in found if path.is_file() and not shut & {path, *path.parents}]


@pytest.mark.parametrize("kind", ["coco", "parquet", "cvat", "yolo", "report"])
def test_a_replaced_file_keeps_its_mode_and_is_never_more_open(
    tmp_path, monkeypatch, usual_umask, kind
):
    first, second = (
        write_store(tmp_path / str(category), [File("a.jpg", (Thing(category),))])
        for category in (0, 1)
    )
    folder, seen = tmp_path / "outputs", []
    write(first, folder / "out", kind)
    for number, path in enumerate(path for path in folder.rglob("*") if path.is_file()):
        path.chmod((0o600, 0o400)[number % 2])
    before, replace = modes(folder), os.replace

    def watched(*paths):
        seen.append(readable_by_others(folder))
        replace(*paths)

    monkeypatch.setattr(os, "replace", watched)
    write(second, folder / "out", kind)
    assert modes(folder) == before
    assert seen == [[]] * len(seen) != []


def test_a_folder_whose_files_all_change_keeps_its_mode(tmp_path, usual_umask):
    for name in "ab":
        store = write_store(tmp_path / name, [File(f"{name}.jpg")])
        findling.export(store, tmp_path / "out", format="yolo")
        if name == "a":
            (tmp_path / "out/images").chmod(0o700)
    assert modes(tmp_path / "out")[tmp_path / "out/images"] == 0o700


def test_a_file_is_private_while_it_is_written_and_then_has_the_old_mode(tmp_path, usual_umask):
    with open_output(tmp_path / "out", ""):
        pass
    assert modes(tmp_path) == {tmp_path / "out": 0o644}
    (tmp_path / "out").chmod(0o660)
    with open_output(tmp_path / "out", ""):
        assert sorted(modes(tmp_path).values()) == [0o600, 0o660]
    assert modes(tmp_path) == {tmp_path / "out": 0o660}
