"""A foreground model from another collection, for collections too small to teach their own."""

import os
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, ValidationError

from findling.stages.backbone.weights import Weights
from findling.storage_schemas.errors import UsageError

BUILT_IN = Path(__file__).with_name("prior.json")


class Prior(BaseModel, frozen=True):
    backbone: str
    """Checksum of the weights whose tokens it was learnt on; it means nothing for others."""
    images: int
    coefficients: tuple[FiniteFloat, ...]

    def fits(self, weights: Weights) -> bool:
        channels = len(self.coefficients) - 1
        return weights.are_called(self.backbone) and channels == weights.config["hidden_size"]


def anchored_file(setting: str) -> str:
    """A file is recorded in full, since workers and later runs start elsewhere."""
    is_word = setting in ("built-in", "none")
    return setting if is_word else os.path.abspath(os.path.expanduser(setting))


def read_prior(setting: str) -> Prior | None:
    """`setting` is "built-in", "none" or the path of a file."""
    if setting == "none":
        return None
    path = BUILT_IN if setting == "built-in" else Path(setting)
    remedy = "Set foreground.prior to built-in, none, or a file from `findling learn-prior`."
    try:
        return Prior.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read the prior {path}: {error.strerror}.", remedy) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text.", remedy) from None
    except ValidationError as error:
        problem = error.errors()[0]
        detail = " ".join([*map(str, problem["loc"]), problem["msg"]])
        raise UsageError(f"{path} is not a prior: {detail}.", remedy) from None
