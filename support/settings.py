"""Settings from a YAML file and flags, onto a dataclass that states each one once."""

import argparse
import dataclasses
import difflib
import math
import os
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

import yaml

from support.errors import UserError

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
LAST_SECTIONS = ("Logs and checkpoints", "Every script", "Speed and memory", "Older methods")  # of --help


def setting(
    default: Any, help: str, *, least: float = 0, most: float = math.inf, may_change: bool = False, section: str = ""
) -> Any:
    """A field. `may_change` marks one that can differ when interrupted work is continued. `section` starts a part of
    --help, which the fields after it are in too."""
    metadata = {"help": help, "range": (least, most), "may_change": may_change, "section": section}
    if default == ():  # a list that is empty unless given
        return field(default_factory=list, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(kw_only=True)
class ModelSettings:
    """How any model is run."""

    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "the models' number format; auto is bf16 where the hardware has it", section="Speed and memory"
    )
    sampler: Literal["fast", "generate"] = setting(
        "fast", "fast is the engine; generate is plain Hugging Face for everything, and much slower", may_change=True
    )
    max_image_tokens: int = setting(1024, "larger images are scaled down to this many tokens", least=4)
    micro_batch_tokens: int = setting(8192, "the most tokens in one forward pass", least=1, may_change=True)
    sampling_tokens: int = setting(300_000, "the most tokens in the sampler's KV cache", least=1, may_change=True)
    check_room: bool = setting(True, "refuse a job that the memory or the disk cannot hold", may_change=True)


@dataclass(kw_only=True)
class CommonSettings(ModelSettings):
    """The settings of every script."""

    out: str = setting(MISSING, "where the results go", may_change=True, section="Every script")
    image_root: str = setting("", "where image paths start; empty: the data file's own folder", may_change=True)
    fields: list[str] = setting(
        (), "which fields of the data to read, as in captions=text; see docs/data.md", may_change=True
    )
    ranks: int = setting(0, "processes to start; 0: one per GPU", may_change=True)
    seed: int = setting(0, "fixes data order, samples and option shuffles")
    accept_changes: bool = setting(False, "continue saved work though its models or settings differ", may_change=True)

    def implied_defaults(self) -> dict[str, Any]:
        """Defaults that follow from other settings. They apply to the settings that the user did not give."""
        return {}

    def check(self) -> None:
        """Refuses settings that do not go together."""


Settings = TypeVar("Settings", bound=CommonSettings)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message.replace("argument --", "setting "))


def parse_settings(kind: type[Settings], description: str | None, argv: Sequence[str] | None = None) -> Settings:
    """YAML entries go through the parser as flags, so that both are checked alike; real flags come later and win."""
    argv = list(sys.argv[1:] if argv is None else argv)
    finder = Parser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", metavar="FILE", help="a YAML file of settings, or the name of one in configs/")
    config = finder.parse_known_args(argv)[0].config
    config_flags = yaml_as_flags(find_config(config), kind) if config else []

    layout = argparse.RawDescriptionHelpFormatter
    usage = "%(prog)s [--config FILE] [--setting value ...]"
    parser = Parser(usage=usage, description=description, parents=[finder], allow_abbrev=False, formatter_class=layout)
    fields = dataclasses.fields(kind)
    for title, items in sections(fields).items():
        group = parser.add_argument_group(title)
        for item in items:
            add_setting(group.add_argument, item)

    given: dict[str, Any] = {}
    for arguments in (config_flags, argv):
        parsed, extra = parser.parse_known_args(arguments)
        if extra:
            name = extra[0].lstrip("-").partition("=")[0]
            raise UserError(unknown(name, [item.name for item in fields]))
        given |= {name: with_home(value) for name, value in vars(parsed).items() if name != "config"}
    for item in fields:
        require_valid(item, given.get(item.name, default_of(item)))

    settings = kind(**kind(**given).implied_defaults() | given)
    settings.check()
    return settings


def default_of(item: dataclasses.Field) -> Any:
    return [] if item.default_factory is list else item.default


def sections(fields: Sequence[dataclasses.Field]) -> dict[str, list[dataclasses.Field]]:
    by_title: dict[str, list[dataclasses.Field]] = {}
    title = ""
    for item in fields:
        title = item.metadata["section"] or title
        by_title.setdefault(title, []).append(item)
    for title in LAST_SECTIONS:
        if title in by_title:
            by_title[title] = by_title.pop(title)
    return by_title


def with_home(value: Any) -> Any:
    """A shell expands ~/ in most flags, but nothing does in a YAML file."""
    if isinstance(value, list):
        return [with_home(part) for part in value]
    if isinstance(value, str) and value.startswith("~/"):
        return os.path.expanduser(value)
    return value


def require_valid(item: dataclasses.Field, value: Any) -> None:
    if default_of(item) is MISSING and value in (MISSING, ""):
        raise UserError(f"setting {item.name} is required: {item.metadata['help']}")
    least, most = item.metadata["range"]
    if item.type in (int, float) and not (least <= value <= most and math.isfinite(value)):
        limits = f"at least {least}" + (f" and at most {most}" if most < math.inf else "")
        raise UserError(f"setting {item.name} is {value}, but must be a number of {limits}")


def add_setting(add_argument: Callable[..., object], item: dataclasses.Field) -> None:
    options: dict[str, Any] = {"type": item.type, "metavar": getattr(item.type, "__name__", "").upper()}
    if get_origin(item.type) is Literal:
        options = {"choices": get_args(item.type)}
    elif item.type is bool:
        options |= {"type": boolean, "nargs": "?", "const": True}
    elif item.type == list[str]:
        options = {"nargs": "+" if default_of(item) is MISSING else "*", "action": "extend", "metavar": "STR"}
    note = "required" if default_of(item) is MISSING else f"default: {default_of(item)!r}"
    text = f"{item.metadata['help']} ({note})".replace("%", "%%")
    add_argument(f"--{item.name}", default=argparse.SUPPRESS, help=text, **options)


def boolean(text: str) -> bool:
    return ["false", "true", "no", "yes", "off", "on", "0", "1"].index(text.lower()) % 2 == 1


def unknown(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, n=1)
    return f"unknown setting {name}" + (f" (did you mean {close[0]}?)" if close else " (--help lists them)")


def find_config(name: str) -> Path:
    for path in (Path(name), CONFIGS / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.yaml")))
    raise UserError(f"config {name} is neither a file nor one of: {shipped}")


class TextLoader(yaml.BaseLoader):
    """Leaves values as they were typed (YAML would read `010` as 8 and `no` as False), and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"{key} is set twice")
        return super().construct_mapping(node, deep)


def yaml_as_flags(path: Path, kind: type[CommonSettings]) -> list[str]:
    try:
        entries = yaml.load(path.read_text(encoding="utf-8-sig"), TextLoader) or {}
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(entries, dict):
        raise UserError(f"{path} must hold lines of `setting: value`")
    types = {item.name: item.type for item in dataclasses.fields(kind)}
    flags = []
    for name, value in entries.items():
        if name not in types:
            raise UserError(f"{path}: {unknown(name, list(types))}")
        if isinstance(value, str):
            flags.append(f"--{name}={'' if value in ('null', '~') else value}")
        elif isinstance(value, list) and types[name] == list[str]:
            flags += [f"--{name}", *map(str, value)]
        else:
            raise UserError(f"{path}: setting {name} takes one value; put text that holds brackets in quotes")
    return flags
