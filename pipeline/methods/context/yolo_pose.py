"""Writes labelled and transferred keypoints as one dataset in Ultralytics' pose layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.labels import Label
from findling.pipeline.exports.training_sets import write_yolo
from findling.pipeline.methods.context.coco_keypoints import FoundKeypoint, KeypointFile, by_object
from findling.pipeline.results.results import Results
from findling.pipeline.snapshot.objects import FoundImage, FoundObject


@dataclass
class _Poses(Dataset):
    """Only the images that have a pose, since the others may well show the object too."""

    poses: Mapping[str, list[tuple[str, NDArray[np.float64]]]] = field(default_factory=dict)
    """By key: each object's class, and its (keypoint, 3) x, y and visibility."""

    def __iter__(self) -> Iterator[tuple[FoundImage, Sequence[Label]]]:
        for image in self.results.images(self.min_score):
            if image.key in self.poses:
                yield image, [_label(image, *pose) for pose in self.poses[image.key]]

    def validation(self) -> NDArray[np.bool_]:
        held, ids = super().validation(), [image.id for image, _ in self]
        return held if 0 < held[ids].sum() < len(ids) else np.zeros_like(held)


def _label(image: FoundImage, name: str, keypoints: NDArray[np.float64]) -> Label:
    keypoints = keypoints.clip(0, [image.width, image.height, 2])
    seen, size = keypoints[keypoints[:, 2] > 0, :2], (image.width, image.height)
    x0, y0, x1, y1 = np.append(seen.min(axis=0) - 1, seen.max(axis=0) + 1).clip(0, size * 2)
    found = FoundObject(0, (x0, y0, x1, y1), 1, 0, np.zeros(0, np.float32), None)
    return Label(found, image, name, found.box, keypoints)


def write_yolo_pose(
    results: Results, out: str, file: KeypointFile, keypoints: Sequence[FoundKeypoint]
) -> None:
    slots, poses = max(len(each.keypoints) for each in file.categories), defaultdict(list)
    for (key, _, category), points in by_object(file.categories, keypoints):
        rows = [(p.x, p.y, 2) if p else (0, 0, 0) for p in map(points.get, range(slots))]
        poses[key].append((file.categories[category].name, np.array(rows, float)))
    header = f"kpt_shape: [{slots}, 3]\n"
    if len(file.categories) == 1 and min(file.mirrored) >= 0:
        header += f"flip_idx: {file.mirrored}\n"
    names = list(dict.fromkeys(each.name for each in file.categories))
    write_yolo(_Poses(results, 1, "boxes", poses=poses), out, names, header)
