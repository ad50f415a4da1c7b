"""The arrays of `--method context`.

A place is (image id, pyramid level, x, y, flip): the top-left cell of an 8×8-cell patch in the
unmirrored level, and whether the patch is to be mirrored.
"""

from findling.storage_schemas.schemas.spec import ArraySpec

PAGE_CELLS = 2048
"""HOG cells that are read together. A level lies on one or two pages, seldom more."""

PAGE_COUNT = ArraySpec("page_count", "int32", ("image",), "Pages of HOG cells per image.")
PAGES = PAGE_COUNT.rows(
    "pages",
    "uint8",
    ("cell", "code"),
    "An image's HOG levels in turn, row by row: 31 channels and the log of texture per cell.",
    by_row=True,
)
WORKING_SIZE = ArraySpec(
    "working_size",
    "int32",
    ("image", "width_height"),
    "Pixels of pyramid level 0; 0, 0 if the image has no textured patch.",
)
SIGNATURE = ArraySpec(
    "signature",
    "uint8",
    ("image", "row", "column", "code"),
    "HOG of the whole image at 80×80 pixels, by which copies are recognised.",
)

TOKEN_COUNT = ArraySpec("token_count", "int32", ("image",), "With `dinov2`: tokens per image.")
TOKEN_GRID = ArraySpec("token_grid", "int32", ("image", "rows_columns"), "Their grid.")
TOKENS = TOKEN_COUNT.rows(
    "patch_tokens", "int8", ("use", "feature"), "Row by row, up to scale: for cells, and for poses."
)
TOKEN_MOMENTS = ArraySpec("token_moments", "float64", ("value", "other"), "Sums of products.")
TOKEN_PROJECTION = ArraySpec(
    "token_projection", "float32", ("value", "code"), "From [token, 1] to a cell's codes."
)
TOKEN_ARRAYS = (TOKEN_COUNT, TOKEN_GRID, TOKENS, TOKEN_PROJECTION)

COPY_OF = ArraySpec("copy_of", "int32", ("image",), "An image that this one repeats, or -1.")
ROSTER = ArraySpec("roster", "int32", ("used_image",), "Ids of the images in use, by key hash.")
ROSTER_HASH = ArraySpec("roster_hash", "uint64", ("used_image",), "The hash of each one's key.")

WINDOW_SUM = ArraySpec("window_sum", "float64", ("value",), "Sum of windows' mirror-even parts.")
WINDOW_PRODUCTS = ArraySpec(
    "window_products", "float32", ("part", "value", "other"), "Sum of their outer products."
)
WINDOW_CENTRE = ArraySpec(
    "window_centre", "float32", ("value",), "Mean of the part of a window that mirroring keeps."
)
WHITENING_ROOTS = ArraySpec(
    "whitening_roots",
    "float32",
    ("part", "whitened", "value"),
    "Whitens the part of a window that mirroring keeps, and the part that it negates.",
)

SEED_PLACE = ArraySpec("seed_place", "int32", ("seed", "place"), "Image, level, x, y and flip.")
SEED_PATCH = ArraySpec(
    "seed_patch", "uint8", ("seed", "row", "column", "code"), "The seed's HOG cells."
)

FOUND_SCORE = ArraySpec("found_score", "float32", ("seed", "hit"), "Best scores in some images.")
FOUND_PLACE = ArraySpec("found_place", "int32", ("seed", "hit", "place"), "Where each was found.")
HIT_SCORE = ArraySpec(
    "hit_score", "float32", ("seed", "hit"), "Likeness to the seed: cosine, or LDA score."
)
HIT_PLACE = ArraySpec(
    "hit_place",
    "int32",
    ("seed", "hit", "place"),
    "Image, level, x, y and flip of the seed, then of its best match in each other image.",
    by_row=True,
)

DIAMONDS = ArraySpec(
    "diamonds", "uint8", ("sample", "cell", "channel"), "The 40 cells around a cell, then itself."
)
CENTRE_MOMENTS = ArraySpec(
    "centre_moments",
    "float32",
    ("component", "value", "other"),
    "Sums of [x, 1][x, 1]ᵀ of the centre cells that each component accounts for.",
)
STUFF_MEANS = ArraySpec(
    "stuff_means",
    "float32",
    ("shape", "component", "dimension"),
    "Mean HOG of each texture component over its half-diamond, padded to 24 cells.",
)
STUFF_VARIANCES = ArraySpec(
    "stuff_variances", "float32", ("shape", "component", "dimension"), "Its variances."
)
STUFF_PROGRESS = ArraySpec(
    "stuff_progress",
    "int32",
    ("shape", "rounds_phase"),
    "Rounds of EM so far, and 0 while components restart, 1 while they settle, 2 when done.",
)
CENTRE_MEANS = ArraySpec(
    "centre_means",
    "float32",
    ("shape", "component", "channel"),
    "What each component predicts for the centre cell.",
)
CENTRE_COVARIANCES = ArraySpec(
    "centre_covariances",
    "float32",
    ("shape", "component", "channel", "other"),
    "The covariance of that prediction.",
)
CELL_MEAN = ArraySpec("cell_mean", "float32", ("channel",), "Mean of all textured cells.")
CELL_COVARIANCE = ArraySpec(
    "cell_covariance", "float32", ("channel", "other"), "Covariance of all textured cells."
)
STUFF_MODEL = (
    STUFF_MEANS,
    STUFF_VARIANCES,
    CENTRE_MEANS,
    CENTRE_COVARIANCES,
    CELL_MEAN,
    CELL_COVARIANCE,
)

CLUSTER_SEED = ArraySpec("cluster_seed", "int32", ("cluster",), "The seed that it grew from.")
CLUSTER_HITS = ArraySpec(
    "cluster_hits", "int32", ("cluster", "hit", "place"), "That seed's row of `hit_place`."
)
USAGE = ArraySpec(
    "usage", "float64", ("cluster", "hit"), "Cells of the thing that each hit has explained."
)
MEMBER_HIT = ArraySpec(
    "member_hit", "int32", ("cluster", "turn"), "The hit that was verified at each turn."
)
MEMBER_SCORE = ArraySpec(
    "member_score",
    "float64",
    ("cluster", "turn"),
    "Summed log likelihood of thing over stuff in the hit's surroundings.",
)
MEMBER_PREDICTORS = ArraySpec(
    "member_predictors", "int32", ("cluster", "turn", "predictor"), "The hits that predicted it."
)
MAP_SHAPE = ArraySpec(
    "map_shape", "int32", ("cluster", "turn", "rows_columns"), "Cells of the member's level."
)
MAPS = ArraySpec(
    "maps",
    "float32",
    ("cell", "ratio_support"),
    "Each member's level in turn, mirrored if its hit is: log ratio ℓ and support β per cell.",
)
CLUSTER_STATE = (
    CLUSTER_SEED,
    CLUSTER_HITS,
    USAGE,
    MEMBER_HIT,
    MEMBER_SCORE,
    MEMBER_PREDICTORS,
    MAP_SHAPE,
    MAPS,
)
CLUSTER_ROW = ArraySpec(
    "cluster_row", "int32", ("cluster", "unit_row"), "Where the verification stage holds it."
)

CLUSTER_SCORE = ArraySpec(
    "cluster_score", "float64", ("cluster",), "Sum of its members' positive scores, each saturated."
)
CLUSTER_CATEGORY = ArraySpec(
    "cluster_category",
    "int32",
    ("cluster",),
    "Its category; -1 if it repeats a better cluster, or fewer than two members scored above 0.",
)
FIND_PLACE = ArraySpec(
    "find_place", "int32", ("find", "place"), "A member of a category that scored above 0."
)
FIND_SCORE = ArraySpec("find_score", "float64", ("find",), "Its verification score.")
FIND_CATEGORY = ArraySpec("find_category", "int32", ("find",), "Its category.")
FIND_BOX = ArraySpec("find_box", "float32", ("find", "edge"), "Its box, in pixels of level 0.")
FIND_MASK_SHAPE = ArraySpec(
    "find_mask_shape", "int32", ("find", "rows_columns"), "The cells of that box."
)
FIND_MASK_BITS = ArraySpec(
    "find_mask_bits", "uint8", ("mask_byte",), "Each find's mask in turn, as `numpy.packbits`."
)
FINDS = (FIND_PLACE, FIND_SCORE, FIND_CATEGORY, FIND_BOX, FIND_MASK_SHAPE, FIND_MASK_BITS)

KNOWN_KEYPOINTS = (
    ArraySpec("known_image", "int64", ("keypoint",), "The image of a given keypoint."),
    ArraySpec("known_label", "int64", ("keypoint",), "Its label, counted across categories."),
    ArraySpec("known_point", "float64", ("keypoint", "x_y"), "Its place, in pixels of level 0."),
    ArraySpec("known_object", "int64", ("keypoint",), "Those of one object have one number."),
    ArraySpec("mirrored_label", "int64", ("label",), "Each label in a mirror; -1 if not known."),
)
TARGETS = ArraySpec("targets", "int32", ("target",), "The images to find keypoints in.")
TRANSFER_TASK = (*KNOWN_KEYPOINTS, TARGETS)
GUESSES = (
    ArraySpec("guess_image", "int32", ("guess",), "The image of a transferred keypoint."),
    ArraySpec("guess_object", "int32", ("guess",), "Which object in that image it belongs to."),
    ArraySpec("guess_label", "int32", ("guess",), "Its label."),
    ArraySpec("guess_point", "float64", ("guess", "x_y"), "Its place, in pixels of level 0."),
    ArraySpec("guess_score", "float64", ("guess",), "Higher is surer; compares across images."),
)
