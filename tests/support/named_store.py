"""A store that has grown and been named, so that a fresh run would give different ids."""

import json
from dataclasses import dataclass
from pathlib import Path

import findling
from findling.pipeline.snapshot.names import revisions
from findling.pipeline.snapshot.snapshot import Snapshot
from support import samples


@dataclass(frozen=True)
class NamedStore:
    source: Path
    store: Path | str
    names: Path

    def identities(self):
        """Return every image's id, and every object's id, category id and name."""
        results = findling.open(self.store, names=self.names)
        objects = results.objects(0)
        return {
            "images": {image.key: image.id for image in results.images()},
            "objects": {
                row.Index: (row.key, row.category, row.name) for row in objects.itertuples()
            },
            "frozen": findling.status(self.store).frozen,
        }


def grown_frozen_named(folder, settings, store=None):
    """Pictures arrive out of key order, one leaves, and the first category ids are retired."""
    made = NamedStore(folder / "source", store or folder / "store", folder / "names.json")
    samples.write_pictures(made.source, range(10, 22))
    findling.discover(made.source, made.store, settings=settings, workers=0)
    for path in sorted(made.source.iterdir()):  # other bytes, so that no object is recognised
        samples.picture(int(path.stem))[0].save(path, quality=95)
    samples.write_pictures(made.source, range(4, 10))
    (made.source / "0012.jpg").unlink()
    findling.resume(made.store, workers=0)
    categories = findling.open(made.store).categories(0).index
    names = {int(each): f"kind {each}" for each in categories if each >= 0}
    revision = revisions(Snapshot.of(made.store))[-1]
    made.names.write_text(json.dumps({"names": names, "revision": revision}))
    samples.write_pictures(made.source, range(4))
    findling.resume(made.store, frozen=True, workers=0)
    findling.clean(made.store)
    return made
