"""Prints the table of settings in docs/config.md, from the config's types and their docstrings."""

import ast
import inspect
import json
from itertools import pairwise
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from khumbu.config.auto_defaults import get_auto_default_keys
from khumbu.config.loader import flatten_config, iterate_config_fields
from khumbu.config.recipe import Config


def _get_field_docstring(section: type[BaseModel], field_name: str) -> str | None:
    """Return a field's docstring as one line, or None for an internal field that describes pretrained weights."""
    defining_class = next(base for base in section.__mro__ if field_name in inspect.get_annotations(base))
    class_node = ast.parse(inspect.getsource(defining_class)).body[0]
    assert isinstance(class_node, ast.ClassDef)
    for statement, next_statement in pairwise(class_node.body):
        is_field = isinstance(statement, ast.AnnAssign) and ast.unparse(statement.target) == field_name
        if is_field and isinstance(next_statement, ast.Expr):
            docstring = ast.literal_eval(next_statement.value)
            return " ".join(docstring.split())
    return None


def format_settings_table() -> str:
    """Return a Markdown table with the key, default and description of every documented setting."""
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    defaults = flatten_config(Config())
    auto_default_keys = {*get_auto_default_keys(), "model.encoder"}
    for key, section, field_name in iterate_config_fields():
        description = _get_field_docstring(section, field_name)
        if not description:
            continue
        annotation = section.model_fields[field_name].annotation
        if get_origin(annotation) is Literal:
            choices = ", ".join(f"`{choice}`" for choice in get_args(annotation))
            description += f" One of {choices}."
        default_text = json.dumps(defaults[key]).replace('"', "")
        default_cell = "by corpus" if key in auto_default_keys else f"`{default_text}`"
        rows.append(f"| `{key}` | {default_cell} | {description} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    print(format_settings_table(), end="")
