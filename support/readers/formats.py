"""The layouts that are more than other names for our fields: COCO, Karpathy, CapRL, chats and files of captions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from support.errors import UserError
from support.readers.fields import IMAGE, Fields, is_known_as, named_fields, take
from support.readers.records import Record, json_records
from support.readers.values import as_id, as_list, as_text, check_characters, parse_literal


def unpack_document(record: Record) -> Iterator[Record]:
    """COCO and Karpathy files are one object that lists all images. Any other record is a row already."""
    if not _lists_images(record.fields):
        yield record
        return
    document = record.fields
    try:
        captions = defaultdict(list)
        annotations = document.get("annotations", [])
        if annotations and not any("caption" in annotation for annotation in annotations):
            raise KeyError("caption")  # COCO's files of boxes and masks look the same otherwise
        for number, annotation in enumerate(annotations, 1):
            if "image_id" in annotation and "caption" in annotation:
                captions[as_id(annotation["image_id"])].append(annotation["caption"])
            else:
                yield Record(f"{record.where}, annotation {number}", None, fault='needs "image_id" and "caption"')
        for number, image in enumerate(document["images"], 1):
            its_captions = captions.pop(as_id(image.get("id")), [])
            yield Record(f"{record.where}, image {number}", {"captions": its_captions, **image})
    except (KeyError, TypeError, AttributeError, UserError) as error:
        raise UserError(f"{record.where}: not laid out as COCO captions or a Karpathy split ({error!r})") from None
    for image_id in captions:
        yield Record(record.where, None, fault=f"a caption has the image_id {image_id}, and no image has that id")


def _lists_images(document: Any) -> bool:
    images = document.get("images") if isinstance(document, dict) else None
    if not isinstance(images, list) or not images or not isinstance(images[0], dict):
        return False
    return "file_name" in images[0] or "sentences" in images[0]


def unpack_fields(fields: Fields) -> None:
    """Brings what a layout has nested or split up to where the readers look."""
    if "message" in fields and not any(map(fields.get, IMAGE)):
        fields.update(_caprl_turns(fields.pop("message")))
    if "comment_number" in fields and "comment" in fields:  # Flickr30k
        del fields["comment_number"]
        fields["caption"] = fields.pop("comment")


def _caprl_turns(message: Any) -> Fields:
    """CapRL's training rows: the image is in the user's turn, and the last turn lists (question, answer) pairs."""
    try:
        turns = parse_literal(message)
        images = []
        for turn in turns:
            if turn["role"] == "user":
                images += [part for part in turn["content"] if part["type"] == "image"]
        return {"images": images, "questions": turns[-1]["content"]}
    except (LookupError, TypeError):
        raise UserError('"message" is not a list of turns with an image, as in CapRL\'s training data') from None


def take_captions(fields: Fields) -> list[str]:
    captions: list[str] = []
    for name in list(fields):
        if not is_known_as("captions", name):
            continue
        written = fields.pop(name)
        try:
            captions += [_caption(item) for item in as_list(written)]
        except UserError:
            if not isinstance(written, str):
                raise
            captions.append(as_text(written))  # a caption may itself be JSON
    return [caption for caption in captions if caption]


def _caption(item: Any) -> str:
    """Text, one of Karpathy's sentences, or a turn of a chat, in which only the model's replies are captions."""
    if not isinstance(item, dict):
        return as_text(item)
    if "raw" in item:
        return as_text(item["raw"])
    speaker = item.get("role", item.get("from"))
    if speaker in ("system", "user", "human"):
        return ""
    said = item.get("content", item.get("value", item))
    if isinstance(said, list):  # parts, such as {"type": "text", "text": ...}
        texts = [as_text(part.get("text") if isinstance(part, dict) else part) for part in said]
        return "\n".join(texts).strip()
    return as_text(said)


def read_captions(path: str) -> dict[str, str]:
    """Id to caption, from JSON Lines of {"id", "caption"}, a COCO results file, or one object of {id: caption}."""
    captions: dict[str, str] = {}
    for record in json_records(path):
        try:
            for image_id, caption in _captions_in(record):
                if image_id in captions:
                    raise UserError(f"a second caption for the id {image_id!r}")
                captions[image_id] = caption
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
    return captions


def _captions_in(record: Record) -> Iterator[tuple[str, str]]:
    if record.fault:
        raise UserError(record.fault)
    fields = named_fields(record.fields)
    if fields.keys().isdisjoint(("id", "image_id", "image", "caption")):
        pairs = list(record.fields.items())
    else:
        image_id = take(fields, ("image_id", "id"))  # where COCO's files have both, `id` numbers the caption
        pairs = [(image_id, fields.get("caption"))]
    for image_id, caption in pairs:
        if not as_id(image_id) or not isinstance(caption, str):
            raise UserError('needs an "id" (or "image_id") and a "caption" that is a string')
        try:
            check_characters(caption)
        except UserError as error:
            raise UserError(f"id {image_id!r}: {error}") from None
        yield as_id(image_id), caption
