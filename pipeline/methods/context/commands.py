"""The command that carries keypoints between images."""

from dataclasses import asdict
from typing import Annotated, Unpack

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Json, Store, command, with_progress
from findling.pipeline.cli.terminal import say, say_json, say_table
from findling.pipeline.options import TransferOptions


@command
def transfer(
    store: Store,
    out: Annotated[str, Argument(help="The COCO keypoint file, or YOLO folder, to write.")],
    keypoints: Annotated[str, Option(metavar="FILE", help="COCO keypoint JSON of some images.")],
    json: Json = False,
    **options: Unpack[TransferOptions],
) -> None:
    """Carry keypoints from labelled images to the others, in a store of --method context."""
    done = with_progress(findling.transfer)(store, keypoints, out, **options)
    if json:
        say_json(asdict(done))
        return
    say(
        f"Wrote {done.keypoints} keypoints in {done.images_with_keypoints} of "
        f"{done.target_images} images to {out}, from {done.labelled_images} labelled images."
    )
    if done.unused_labelled_images:
        say(f"{done.unused_labelled_images} more are not in the store, or are set aside as copies.")
    if not done.mirrors:
        say("The file has no flip pairs, so no keypoint was carried through a mirror.")
    for score in done.scores:
        say(f"\nEach labelled image from the others, within {score.tolerance:.0%} of its object")
        rows = [
            ("", "area to the lower recall", "recall"),
            ("context prediction", f"{score.area:.1f}", f"{score.recall:.1f}"),
            (done.baseline, f"{score.baseline_area:.1f}", f"{score.baseline_recall:.1f}"),
        ]
        say_table(rows, indent=2)
