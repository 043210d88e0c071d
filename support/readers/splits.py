"""The names of a data set's splits."""

SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def in_split(example_split: str, wanted: str) -> bool:
    """Whether a row belongs to the wanted split. It does if either of the two names none."""
    if not example_split or not wanted:
        return True
    example_split, wanted = _usual_name(example_split), _usual_name(wanted)
    if example_split == "restval" and wanted == "train":  # Karpathy's name for COCO's spare validation images
        return True
    return example_split == wanted


def _usual_name(split: str) -> str:
    return SPELLINGS.get(split.lower(), split.lower())
