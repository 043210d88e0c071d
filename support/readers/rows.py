"""A source's records to checked rows, one image each. What cannot be used is left out and counted."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from support.errors import UserError
from support.images import ImageSource
from support.readers.extra import extra_fields
from support.readers.fields import ID, Fields, Renames, named_fields, take
from support.readers.formats import take_captions, unpack_fields
from support.readers.image_fields import ImageFinder, take_images
from support.readers.left_out import Tally, describe
from support.readers.questions import QuestionReader, ReadQuestion, filled
from support.readers.records import Record
from support.readers.scenes import scene_file
from support.readers.sources import TABLE_SUFFIXES, read_records
from support.readers.splits import in_split
from support.readers.values import as_id, as_optional_text, as_text


class Row(NamedTuple):
    id: str
    image: ImageSource
    questions: list[ReadQuestion]
    captions: list[str]
    labelled_by: str
    split: str
    extra: Fields


class Opened(NamedTuple):
    """A record whose images have been taken out, so that it is small enough to keep."""

    where: str
    images: list[ImageSource]  # paths as written
    fields: Fields  # those that no reader has taken yet
    names: list[str]  # of all its fields, as written
    row_index: str  # what a table's other rows call this one


def read_rows(
    source: str, image_root: str, split: str, check_images: bool, fields: Sequence[str], left_out: Counter[str]
) -> Iterator[Row]:
    """Adds to `left_out` as it goes. The checks of the source as a whole come after its last row."""
    if source.startswith("scenes:"):
        source = str(scene_file(source.removeprefix("scenes:")))
        image_root, split = "", ""
    reader = RowReader(Renames(fields), ImageFinder(source, image_root, check_images), Tally(left_out))
    with _paused_garbage_collection():
        yield from reader.rows(source, split)
    reader.check_whole(source)


class RowReader:
    def __init__(self, renames: Renames, finder: ImageFinder, tally: Tally) -> None:
        self.renames = renames
        self.finder = finder
        self.tally = tally
        self.left_out = tally.left_out
        self.questions = QuestionReader(renames, tally)
        self.images: set[ImageSource] = set()
        self.first_use: dict[str, str] = {}  # id -> the row that brought it

    def rows(self, source: str, split: str) -> Iterator[Row]:
        is_table = source.lower().endswith(TABLE_SUFFIXES)
        records = self._open_all(read_records(source, split, self.renames), is_table)
        if is_table:
            records = _with_shared_images(list(records))
        for record in records:
            try:
                row = self._row(record, split)
            except UserError as error:
                self.tally.add_bad("row", f"{record.where}: {error}")
                continue
            if row is not None:
                self.tally.good["row"] += 1
                yield row

    def check_whole(self, source: str) -> None:
        self.renames.check_all_matched(source)
        self.questions.check_numbers(source)
        self.tally.check_mostly_good(source)
        if self.images:
            return
        if self.left_out:
            raise UserError(f"{source} has no images to use: left out {describe(self.left_out)}")
        raise UserError(f"{source} has no images")

    def _open_all(self, records: Iterator[Record], is_table: bool) -> Iterator[Opened]:
        for record in records:
            try:
                yield self._open(record, is_table)
            except UserError as error:
                self.tally.add_bad("row", f"{record.where}: {error}")

    def _open(self, record: Record, is_table: bool) -> Opened:
        if record.fault:
            raise UserError(record.fault)
        fields = named_fields(record.fields)
        index = _index(fields.get("index", "")) if is_table else ""
        fields = self.renames.apply(fields)
        if is_table:
            fields.pop("index", None)
        unpack_fields(fields)
        images = take_images(fields, record, self.renames)
        return Opened(record.where, images, fields, list(record.fields), index)

    def _row(self, record: Opened, wanted_split: str) -> Row | None:
        """None for a row that is sound, but not for us."""
        fields = record.fields
        split = as_optional_text(fields.pop("split", None))
        if not in_split(split, wanted_split):
            self.left_out[f"rows of the split {split!r}"] += 1
            return None
        if len(record.images) > 1:
            self.left_out["rows with several images"] += 1
            return None
        if not record.images:
            advice = "If one of them is the image, name it with --fields image=NAME"
            raise UserError(f'no "image" among the filled fields ({filled(fields)}). {advice}')

        image = record.images[0]
        row_id = as_id(take(fields, ID))
        if isinstance(image, str):
            row_id = row_id or image
            image = self.finder.find(image)
        else:
            row_id = row_id or record.row_index or image.digest[:16]
        is_new = image not in self.images  # or else it merges, under the earlier row's id
        if is_new and row_id in self.first_use:
            raise UserError(f"the id {row_id!r} names another image in {self.first_use[row_id]}")

        labelled_by = as_text(fields.pop("labelled_by", ""))
        captions = take_captions(fields)
        questions = self.questions.take_questions(fields, record.where)
        extra = extra_fields(record.names, fields, self.left_out)
        if is_new:
            self.images.add(image)
            self.first_use[row_id] = record.where
        return Row(row_id, image, questions, captions, labelled_by, split, extra)


def _with_shared_images(records: list[Opened]) -> Iterator[Opened]:
    """VLMEvalKit stores an image once. Other rows, earlier ones too, give that row's index in its place."""
    images_at = {}
    for record in records:
        if record.row_index and record.images != [record.row_index]:
            images_at[record.row_index] = record.images
    for record in records:
        named = _index(str(record.images[0])) if record.images else ""
        if named in images_at:
            record = record._replace(images=images_at[named])
        yield record


def _index(cell: str) -> str:
    return cell.strip().removesuffix(".0")  # pandas may write 7 as 7.0


@contextmanager
def _paused_garbage_collection() -> Iterator[None]:
    """Rows form no cycles, and searching millions of them for one makes loading grow faster than the file."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
