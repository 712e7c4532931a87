"""YAML as people write it, within limits, and with the line of every key."""

import re
from typing import Any

import yaml

from moejax.errors import MoejaxError

Lines = dict[tuple[str, ...], int]
LARGEST_CONFIG = 1 << 20  # characters
_MOST_VALUES, _DEEPEST = 1 << 17, 32  # once aliases are expanded


class _Loader(yaml.SafeLoader):
    """As in YAML 1.2, 1e-4 is a number, while dates, 010 and 1:30 are not what YAML 1.1 makes of them."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [
            (tag, pattern) for tag, pattern in resolvers if not tag.endswith(("timestamp", "int", "float", "value"))
        ]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
    )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def _note_lines(node: Any, path: tuple[str, ...], lines: Lines) -> None:
    if len(lines) > _MOST_VALUES or len(path) > _DEEPEST:
        raise ValueError(f"it is over the limit of {_MOST_VALUES:,} values, or of {_DEEPEST} levels")
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = [(str(index), item, item) for index, item in enumerate(node.value)]
    elif isinstance(node, yaml.MappingNode):
        children = [(key.value if isinstance(key, yaml.ScalarNode) else "?", key, value) for key, value in node.value]
    for name, start, child in children:
        if (*path, name) in lines:
            raise yaml.MarkedYAMLError(problem=f"the key {name!r:.60} appears twice", problem_mark=start.start_mark)
        lines[*path, name] = start.start_mark.line + 1
        _note_lines(child, (*path, name), lines)


def parse_yaml(origin: str, text: str) -> tuple[Any, Lines]:
    lines: Lines = {}
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        _note_lines(root, (), lines)
        return root and loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        if (at := text.find("\xa0")) >= 0:
            number = text.count("\n", 0, at) + 1
            advice += f"; line {number} has a no-break space, which YAML does not take for a space"
        raise MoejaxError(f"{origin}{line}: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise MoejaxError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}") from None


def as_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
