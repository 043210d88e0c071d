"""Raw rows, in our layout or another project's, to rows of one shape."""

import ast
import base64
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

from support.errors import UserError
from support.images import EmbeddedImage, ImageSource
from support.readers.options import LETTERS, names_an_option, split_options, strip_labels
from support.readers.records import Record, field_name, json_records
from support.readers.sources import IMAGE_FIELDS, TABLE_SUFFIXES, read_records

# Ours first, then what other projects call the same thing.
ID_FIELDS = ("id", "cocoid", "image_id", "imgid")
QUESTIONS_FIELDS = ("questions", "qas", "qa_list", "ground_truth")  # CapRL's filter adds `qas` beside `qa_list`
ANSWER_FIELDS = ("answer", "answers", "correct_answer", "correct")
BASE64_IMAGE = re.compile(
    r"data:|/9j/|iVBORw0K|R0lGOD|UklGR|.{1024}"
)  # a URI, JPEG, PNG, GIF, WebP, or too long a path

_caption_field = lru_cache(maxsize=1024)(re.compile(r"captions?|caption_?\d+|sentences").fullmatch)
_option_field = lru_cache(maxsize=1024)(re.compile(r"(?:(?:option|choice)_?)?([a-z])").fullmatch)

Fields = dict[str, Any]


class RawQuestion(NamedTuple):
    text: str
    options: list[str]
    answer: str | int | list[str]  # as written; "" if there is none
    category: str


class Row(NamedTuple):
    where: str
    id: str
    images: list[ImageSource]  # paths as written
    questions: list[RawQuestion]
    captions: list[str]
    labelled_by: str
    split: str


def read_rows(source: str, split: str) -> Iterator[Row]:
    records = (record for whole in read_records(source, split) for record in _unpack_document(whole))
    if not source.lower().endswith(TABLE_SUFFIXES):
        yield from map(_row, records)
        return
    # VLMEvalKit stores an image once. Other rows, earlier ones too, give that row's index in its place.
    rows = [(_text(record.fields.get("index")).removesuffix(".0"), _row(record)) for record in records]
    images_at = {index: row.images for index, row in rows if row.images != [index]}
    for index, row in rows:
        images = images_at.get(str(row.images[0]).removesuffix(".0"), row.images)  # pandas may write 7 as 7.0
        yield row._replace(images=images, id=row.id or ("" if isinstance(images[0], str) else index))


def read_captions(path: str) -> dict[str, str]:
    """Id to caption, from JSON Lines of {"id", "caption"} or from a COCO results file."""
    captions: dict[str, str] = {}
    for record in json_records(path):
        try:
            fields = _fields(record.fields)
            # Where COCO's files have both, `id` numbers the caption.
            image_id, caption = _id(_first(fields, ("image_id", "id"))), fields.get("caption")
            if not image_id or not isinstance(caption, str):
                raise UserError('needs an "id" (or "image_id") and a "caption" that is a string')
            if image_id in captions:
                raise UserError(f"a second caption for the id {image_id!r}")
        except UserError as error:
            raise UserError(f"{record.where}: {error}") from None
        captions[image_id] = caption
    return captions


def _unpack_document(record: Record) -> Iterator[Record]:
    """COCO and Karpathy files are one object that lists all images. Any other record is a row already."""
    document = record.fields
    images = document.get("images") if isinstance(document, dict) else None
    first = images[0] if isinstance(images, list) and images else None
    if not (isinstance(first, dict) and first.keys() & {"file_name", "sentences"}):
        yield record
        return
    try:
        captions = defaultdict(list)
        for annotation in document.get("annotations", []):
            captions[_id(annotation["image_id"])].append(annotation["caption"])
        for number, image in enumerate(document["images"], 1):
            yield Record(
                f"{record.where}, image {number}", {"captions": captions.pop(_id(image.get("id")), []), **image}
            )
    except (KeyError, TypeError, AttributeError, UserError) as error:
        raise UserError(f"{record.where}: not laid out as COCO captions or a Karpathy split ({error!r})") from None
    if captions:
        raise UserError(f"{record.where}: a caption has the image_id {next(iter(captions))}, and no image has that id")


def _row(record: Record) -> Row:
    try:
        fields = _fields(record.fields)
        if "message" in fields and not _images(fields):
            fields |= _caprl_turns(fields["message"])
        if "comment_number" in fields:  # Flickr30k
            fields["caption"] = fields.get("comment")
        images = [_image_source(image, record) for image in _images(fields)]
        if not images:
            raise UserError(f'no "image" among the filled fields ({", ".join(filter(fields.get, fields))})')
        row_id = _id(_first(fields, ID_FIELDS))
        labelled_by, split = _text(fields.get("labelled_by")), _text(fields.get("split"))
        return Row(record.where, row_id, images, _questions(fields), _captions(fields), labelled_by, split)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def _caprl_turns(message: Any) -> Fields:
    """CapRL's training rows: the image is in the user's turn, and the last turn lists (question, answer) pairs."""
    try:
        turns = _literal(message)
        parts = [part for turn in turns if turn["role"] == "user" for part in turn["content"]]
        return {"images": [part for part in parts if part["type"] == "image"], "questions": turns[-1]["content"]}
    except (LookupError, TypeError):
        raise UserError('"message" is not a list of turns with an image, as in CapRL\'s training data') from None


def _images(fields: Fields) -> list[str | bytes]:
    images = []
    for image in _items(_first(fields, IMAGE_FIELDS)):
        if isinstance(image, dict):
            image = _first(_fields(image), ("bytes", "image", "path"))
        if not isinstance(image, str | bytes):
            raise UserError(f"the image is {image!r:.60}, not a path or an embedded image")
        images.append(image.strip() if isinstance(image, str) else image)
    return images


def _image_source(image: str | bytes, record: Record) -> ImageSource:
    if isinstance(image, str) and not BASE64_IMAGE.match(image):
        return os.path.join(_text(record.fields.get("filepath")), image)  # Karpathy's sub-folder
    content = _decode(image)
    digest = hashlib.sha256(content).hexdigest()
    read = partial(_reread_image, record.reread, digest) if record.reread else partial(bytes, content)
    return EmbeddedImage(digest, record.where, read)


def _reread_image(reread: Callable[[], Any], digest: str) -> bytes:
    content = _decode(_images(_fields(reread()))[0])
    if hashlib.sha256(content).hexdigest() != digest:
        raise UserError("the file has changed since it was loaded")
    return content


def _decode(image: str | bytes) -> bytes:
    try:
        return image if isinstance(image, bytes) else base64.b64decode(image.rpartition(",")[2])
    except ValueError as error:
        raise UserError(f"the embedded image is cut short or is not base64 ({error})") from None


def _questions(fields: Fields) -> list[RawQuestion]:
    listed = _first(fields, QUESTIONS_FIELDS)
    if listed is None and "reward_model" in fields:
        listed = _fields(_literal(fields["reward_model"])).get("ground_truth")
    if listed is not None:
        return [_question(question) for question in _items(listed)]
    answer = _first(fields, ANSWER_FIELDS)
    if answer is None and _first(fields, ("question",)) is None:
        return []
    accepted = _literal(answer)  # how a table holds a list
    if (
        isinstance(accepted, list)
        and all(isinstance(item, str | int | float) for item in accepted)
        and not _options(fields)
    ):
        answer = accepted
    return [_question(fields | {"answer": answer})]  # the row is itself one question


def _question(written: Any) -> RawQuestion:
    is_pair = isinstance(written, list | tuple) and len(written) == 2
    fields = (
        dict(zip(("question", "answer"), written)) if is_pair else _fields(written, "questions in valid JSON or Python")
    )
    text, options, answer = _text(fields.get("question")), _options(fields), _first(fields, ANSWER_FIELDS)
    if not text:
        raise UserError(f'no "question" among the filled fields ({", ".join(filter(fields.get, fields))})')
    if isinstance(answer, list):
        answer = [accepted for accepted in map(_text, answer) if accepted]
    elif type(answer) is not int:
        answer = _text(answer)
    if not options and not isinstance(answer, list):
        stem, carried = split_options(text)
        if carried and names_an_option(answer, carried):  # an open question may have parts (a) and (b) too
            text, options = stem, carried
    if hint := _text(fields.get("hint")):
        text = f"{hint}\n{text}"
    return RawQuestion(text, options, answer, _text(fields.get("category")))


def _options(fields: Fields) -> list[str]:
    listed = _literal(_first(fields, ("options", "choices")))
    if isinstance(listed, list | tuple):
        return strip_labels([_text(option) for option in listed])
    lettered = fields if listed is None else _fields(listed, "a list of options")
    by_letter = {match[1]: value for name, value in lettered.items() if (match := _option_field(name))}
    options = [_text(by_letter[letter]) for letter in takewhile(by_letter.__contains__, LETTERS.lower())]
    if listed is not None and len(options) < len(listed):
        raise UserError(f"the options are {listed!r:.60}, not a list or an object with the keys A, B...")
    return options if any(options) else []


def _captions(fields: Fields) -> list[str]:
    captions = []
    for name in filter(_caption_field, fields):
        for caption in _items(fields[name]):
            is_sentence = isinstance(caption, dict) and "raw" in caption  # Karpathy's
            captions.append(_text(caption["raw"] if is_sentence else caption))
    return [caption for caption in captions if caption]


def _fields(value: Any, expected: str = "an object with named fields") -> Fields:
    if not isinstance(value, dict):
        raise UserError(f"expected {expected}, found {value!r:.60}")
    return {field_name(name): item for name, item in value.items()}


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    for name in names:
        if name in fields and fields[name] not in (None, ""):
            return fields[name]
    return None


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise UserError(f"expected text, found {value!r:.60}")


def _id(value: Any) -> str:
    return _text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _items(value: Any) -> list[Any]:
    value = _literal(value)
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, "") else [value]


def _literal(value: Any) -> Any:
    """The list or object that a string spells in JSON or in Python. Any other value, as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value
