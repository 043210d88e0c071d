"""Settings from a YAML file and flags, onto a dataclass that states each one once."""

import argparse
import dataclasses
import difflib
import json
import math
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, get_args, get_origin

import yaml

from support.errors import UserError

CONFIGS = Path(__file__).resolve().parent.parent / "configs"


def setting(default: Any, help: str, *, least: float = 0, most: float = math.inf, may_change: bool = False) -> Any:
    """A field. `may_change` marks one that can differ when interrupted work is continued."""
    return field(default=default, metadata={"help": help, "range": (least, most), "may_change": may_change})


@dataclass(kw_only=True)
class ModelSettings:
    """How any model is run."""

    precision: Literal["auto", "bf16", "fp32"] = setting("auto", "auto is bf16 where the hardware has it")
    max_image_tokens: int = setting(1024, "larger images are scaled down to this many tokens", least=4)
    micro_batch_tokens: int = setting(8192, "tokens in one forward pass", least=1, may_change=True)


@dataclass(kw_only=True)
class CommonSettings(ModelSettings):
    """The settings of every script."""

    out: str = setting(MISSING, "where the results go", may_change=True)
    image_root: str = setting("", "the folder that image paths are relative to; empty: the data file's own")
    sampler: Literal["fast", "generate"] = setting("fast", "our sampler and scorer, or Hugging Face's generate")
    sampling_tokens: int = setting(300_000, "tokens held in the sampler's cache", least=1, may_change=True)
    ranks: int = setting(0, "processes to start; 0: one per GPU", may_change=True)
    seed: int = setting(0, "fixes data order, samples and option shuffles")


Settings = TypeVar("Settings", bound=CommonSettings)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message.replace("argument --", "setting "))


def parse_settings(
    kind: type[Settings], description: str | None, argv: Sequence[str] | None = None, **defaults: Any
) -> Settings:
    """YAML entries go through the parser as flags, so that both are checked alike; real flags come later and win."""
    argv = list(sys.argv[1:] if argv is None else argv)
    finder = Parser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", metavar="FILE", help="a YAML file of settings, or the name of one in configs/")
    config = finder.parse_known_args(argv)[0].config
    flags = yaml_as_flags(find_config(config), kind) if config else []

    layout = argparse.RawDescriptionHelpFormatter
    usage = "%(prog)s [--config FILE] [--setting value ...]"
    parser = Parser(usage=usage, description=description, parents=[finder], allow_abbrev=False, formatter_class=layout)
    fields = dataclasses.fields(kind)
    for item in fields:
        add_setting(parser, item, defaults.get(item.name, item.default))
    values = {item.name: defaults.get(item.name, item.default) for item in fields}
    for arguments in (flags, argv):
        parsed, extra = parser.parse_known_args(arguments)
        if extra:
            raise UserError(unknown(extra[0].lstrip("-").partition("=")[0], list(values)))
        values |= {name: value for name, value in vars(parsed).items() if name in values}
    for item in fields:
        value, (least, most) = values[item.name], item.metadata["range"]
        if item.default is MISSING and value in (MISSING, ""):
            raise UserError(f"setting {item.name} is required: {item.metadata['help']}")
        if item.type in (int, float) and not (least <= value <= most and math.isfinite(value)):
            limits = f"at least {least}" + (f" and at most {most}" if most < math.inf else "")
            raise UserError(f"setting {item.name} is {value}, but must be a number of {limits}")
    return kind(**values)


def add_setting(parser: Parser, item: dataclasses.Field, default: Any) -> None:
    options: dict[str, Any] = {"type": item.type, "metavar": getattr(item.type, "__name__", "").upper()}
    if get_origin(item.type) is Literal:
        options = {"choices": get_args(item.type)}
    elif item.type is bool:
        options |= {"type": boolean, "nargs": "?", "const": True}
    elif item.type == list[str]:
        options = {"nargs": "+", "action": "extend", "metavar": "STR"}
    note = "required" if default is MISSING else f"default: {default!r}"
    text = f"{item.metadata['help']} ({note})".replace("%", "%%")
    parser.add_argument(f"--{item.name}", default=argparse.SUPPRESS, help=text, **options)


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
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is set twice")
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


def identity(settings: CommonSettings) -> dict[str, Any]:
    """The settings that make this run the run that it is."""
    fixed = (item.name for item in dataclasses.fields(settings) if not item.metadata["may_change"])
    return {name: getattr(settings, name) for name in fixed}


def require_same(before: Mapping[str, Any], now: Mapping[str, Any], out: object) -> None:
    changes = [
        f"{name} was {json.dumps(before[name])} and is now {json.dumps(value)}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]
    if changes:
        raise UserError(f"{out} holds another run: {'; '.join(changes)}. Restore that, or choose another --out")
