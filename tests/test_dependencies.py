"""What the README says of licences and platforms holds for a default install."""

import re
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

PERMISSIVE = re.compile(r"MIT|BSD|Apache|PSF|Python Software Foundation|ISC|Zlib|CC0")
COPYLEFT = re.compile(r"GPL|MPL|EPL|EUPL|CDDL|SSPL|General Public|Mozilla|Eclipse")
WEAK_COPYLEFT_PACKAGES = {"certifi", "tqdm"}
"""MPL-2.0, which binds only changes to their own files."""
GCC_RUNTIME = {"gfortran", "gomp", "quadmath"}
"""GPL with the runtime exception; libquadmath is LGPL, and linked dynamically."""
PERMISSIVE_LIBRARIES = re.compile(
    r"(scipy_)?openblas.*|crc32c|Xau|xcb|avif|aom|brotli.*|freetype|harfbuzz|jpeg|lcms2|lzma|"
    r"openjp2|openjph|png16|sharpyuv|tiff|webp.*|zstd|Lerc|SPERR|SZ3c|aec|sz|blosc2?|charls|"
    r"cpcodec|deflate|gif|jpegxr|jxrglue|jxl.*|lz4|lzfse|lzham.*|lzokay|meshoptimizer|snappy|"
    r"uhdr|zfp|zopfli"
)


def default_install():
    found, waiting = {}, [Requirement(line) for line in PROJECT["dependencies"]]
    while waiting:
        wanted = waiting.pop()
        key = canonicalize_name(wanted.name), frozenset(wanted.extras)
        if key not in found:
            found[key] = distribution(wanted.name)
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            needs = map(Requirement, found[key].requires or [])
            waiting += [n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))]
    return {name: package for (name, _), package in found.items()}


def licence(package):
    fields = package.metadata
    stated = [line for line in fields.get_all("Classifier", []) if line.startswith("License")]
    heading = fields.get("License", "").partition("\n")[0]
    return fields.get("License-Expression") or " ".join([*stated, heading])


def test_default_dependencies_are_permissive():
    licences = {name: licence(package) for name, package in default_install().items()}
    others = {
        name
        for name, text in licences.items()
        if COPYLEFT.search(text) or not PERMISSIVE.search(text)
    }
    assert others <= WEAK_COPYLEFT_PACKAGES


def test_libraries_bundled_in_default_wheels_are_permissive():
    """A package's metadata leaves these out. Read a new one's licence, and then list it."""
    bundled = {
        (name, re.split(r"[-.]", file.name.removeprefix("lib"))[0])
        for name, package in default_install().items()
        for file in package.files
        if file.parent.name.endswith(".libs")
    }
    assert {
        (name, library)
        for name, library in bundled
        if library not in GCC_RUNTIME and not PERMISSIVE_LIBRARIES.fullmatch(library)
    } == set()


def test_the_readme_states_the_supported_platforms():
    readme = " ".join((ROOT / "README.md").read_text().split())
    stated = re.search(r"findling needs Python 3\.(\d+) to 3\.(\d+) on Linux", readme)
    assert stated
    versions = [f"3.{minor}" for minor in range(int(stated[1]), int(stated[2]) + 1)]
    allowed = SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}" for n in range(30))
    assert list(allowed) == versions
    assert [line for line in PROJECT["classifiers"] if re.match("Operating|Programming", line)] == [
        "Operating System :: POSIX :: Linux",
        *(f"Programming Language :: Python :: {version}" for version in versions),
    ]
