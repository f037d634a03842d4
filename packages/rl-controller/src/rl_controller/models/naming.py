"""Between the names and layouts that weights have in memory, and those that they are stored with."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

Keys = list[tuple[str, str | None]]
"""The keys that one weight is loaded from, each with its converter's pattern or None."""


class Naming:
    """transformers' own rules for the names and layouts of one model's stored weights."""

    def __init__(self, module: PreTrainedModel) -> None:
        rules = get_model_conversion_mapping(module)
        self._module, self._wanted = module, module.state_dict()
        self._renamings = [rule for rule in rules if isinstance(rule, core.WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, core.WeightConverter)]

    def sources(self, keys: Iterable[str]) -> dict[str, Keys]:
        """By in-memory name. A key that the model doesn't load is left out, and one that is split comes under its
        first part's name.
        """
        sources: dict[str, Keys] = defaultdict(list)
        prefix, wanted = self._module.base_model_prefix, self._wanted
        for key in sorted(keys, key=core.dot_natural_key):
            name, pattern = core.rename_source_key(key, self._renamings, self._converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name, pattern = key, None
            if name in wanted:
                sources[name].append((key, pattern))
        return dict(sources)

    def loaded(self, name: str, keys: Keys, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The weights that come of one entry of `sources`. It empties `tensors`, which are those of `keys`."""
        if keys[0][1] is None:
            yield name, tensors[keys[0][0]]
            return
        converter: Any = copy.deepcopy(next(rule for rule in self._converters if keys[0][1] in rule.source_patterns))
        for key, pattern in keys:
            converter.add_tensor(name, key, pattern, tensors.pop(key))
        try:
            converted = converter.convert(name, model=self._module, config=self._module.config)
        except RuntimeError as error:
            raise ValueError(f"Some parts of {name} are missing or have another shape. {error}") from error
        for target, value in converted.items():
            yield target, value[0] if isinstance(value, list) else value

    def stored(self, layer: Mapping[str, Tensor], sources: Mapping[str, Keys]) -> Iterator[tuple[str, Tensor]]:
        """One layer's weights under the keys in `sources`. Any others get those of the family's published models."""
        converted = {}
        for name, tensor in layer.items():
            if name in sources and sources[name][0][1] is None:
                yield from ((key, tensor) for key, _ in sources[name])
            else:
                converted[name] = tensor
        published = core.revert_weight_conversion(self._module, converted) if converted else {}
        # The source's keys may differ from the family's usual ones, by a wrapper's prefix for one.
        renamed: dict[str, str] = {}
        for name, keys in self.sources(published).items():
            if name in sources:
                renamed |= dict(zip(_in_order(keys), _in_order(sources[name]), strict=True))
        yield from ((renamed.get(key, key), tensor) for key, tensor in published.items())


def by_layer(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """A layer at a time: some families store several of its weights as one."""
    for _, layer in itertools.groupby(weights, key=lambda item: re.sub(r"(?<=\.)(\d+)\..*", r"\1", item[0])):
        yield dict(layer)


def _in_order(keys: Keys) -> list[str]:
    return [key for key, _ in sorted(keys, key=lambda item: item[1] or "")]
