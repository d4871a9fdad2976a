"""An ordinary `nn.Module` as a method. docs/own-method.md gives the contract."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import AfterValidator, Field, create_model
from torch import Tensor, nn

from tagray.errors import TagrayError, unknown
from tagray.hashing import digest
from tagray.models.user.source import Source
from tagray.training.batch import Batch
from tagray.training.method import Method, TrainConfig
from tagray.training.tensors import Sizes

_PROBE_NODES, _PROBE_WIDTH = 101, 384
_INPUT_NAMES = r"in(put)?_(channels|features|feats|dim|size)|(num_(node_)?|n_?)feat(ures)?"
_OUTPUT_NAMES = r"out(put)?_(channels|features|feats|dim|size)|(num_|n_?)?class(es)?"


class UserMethod(Method):
    """Trains on the whole graph. The user's class is reached only through `source`."""

    source: ClassVar[Source]
    class_name: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]
    """The parameters that its constructor takes."""

    def __init__(self, config: TrainConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        own, self.num_classes = getattr(self.source.module(), self.class_name), sizes.num_classes
        with self.source.blamed(_place(own.__init__)):
            arguments = {name: getattr(config, name) for name in self.arguments}
            widths = zip(_width_names(own), (sizes.widths["x"], sizes.num_classes), strict=True)
            self.net = own(**dict(widths), **arguments)
        if any(map(nn.parameter.is_lazy, self.net.parameters())):
            with torch.no_grad():
                self.eval()._logits(*_small_graph(sizes.widths["x"]))
            for module in self.net.modules():  # With cached=True, PyG would keep that graph.
                vars(module).update({k: None for k in vars(module) if k.startswith("_cached")})

    @classmethod
    def check(cls, config: TrainConfig, num_classes: int) -> None:
        """Takes a training step and a prediction on a small random graph."""
        with torch.random.fork_rng(devices=[]):
            model, graph = cls(config, Sizes({"x": _PROBE_WIDTH}, num_classes)), _small_graph()
            places = {name: value.data_ptr() for name, value in model.learned().items()}
            loss = model.train()._logits(*graph).sum() + model._extra_loss()
            with cls.source.blamed(_place(model.net.forward)):
                loss.backward()
            with torch.no_grad():
                model.eval()._logits(*graph)
        for name, value in model.net.state_dict().items():
            if value.data_ptr() != places.get(f"net.{name}"):
                raise TagrayError(
                    f"{_place(model.net.forward)}: {name} is replaced during a step, so its value "
                    "at the best epoch would be lost. Update it in place, as with copy_."
                )

    @classmethod
    def encoder_name(cls, config: Any, features_model: str | None) -> None:
        """A parameter called `encoder` is the user's own."""

    def forward(self, batch: Batch) -> Tensor:
        return self._logits(batch.node("x"), batch.graph.edge_index)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        return super().loss(batch, labels) + self._extra_loss()

    def _logits(self, x: Tensor, edge_index: Tensor) -> Tensor:
        with self.source.blamed(_place(self.net.forward)):
            # Copies, since later steps and runs read the same tensors.
            logits = self.net(x.clone(), edge_index.clone())
        self._require(logits, (len(x), self.num_classes), "forward", "logits [nodes, classes]")
        return logits

    def _extra_loss(self) -> Tensor | float:
        if not hasattr(self.net, "extra_loss"):
            return 0.0
        with self.source.blamed(_place(self.net.extra_loss)):
            loss = self.net.extra_loss()
        if not isinstance(loss, int | float):
            self._require(loss, (), "extra_loss", "one number")
        return loss

    def _require(self, found: Any, shape: tuple[int, ...], function: str, what: str) -> None:
        if not isinstance(found, Tensor) or found.shape != shape:
            seen = list(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise TagrayError(
                f"{_place(getattr(self.net, function))}: {self.class_name}.{function} must return "
                f"{what}, here of shape {list(shape)}, but returned {seen}."
            )


def load_method(location: str) -> type[Method]:
    """From `FILE.py:Class`."""
    file, _, name = location.rpartition(":") if ".py:" in location else (location, "", "")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise TagrayError(f"Cannot load {location}: the file {path} does not exist.")
    source = Source.read(path)
    module = source.module()
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if name not in classes:
        raise unknown(f"nn.Module in {file}", name, classes, "Write --model FILE.py:Class.")
    own = classes[name]
    with source.blamed(_place(own.__init__)):
        arguments = _arguments(own)
        config = _config_class(arguments, getattr(own, "defaults", {}))
        grid = dict(getattr(own, "grid", {}))
    declared = {"Config": config, "grid": grid, "version": int(digest(source, name)[:12], 16)}
    declared |= {"source": source, "class_name": name, "arguments": tuple(arguments)}
    return type(name, (UserMethod,), declared | {"location": f"{path}:{name}"})


def _width_names(own: type[nn.Module]) -> tuple[str, str]:
    """The arguments that take the input's width and the number of classes."""
    names = list(inspect.signature(own).parameters)
    if len(names) < 2:
        raise TypeError("it must take in_channels and out_channels")
    first, second = (
        next((name for name in names if re.fullmatch(pattern, name)), names[place])
        for place, pattern in enumerate((_INPUT_NAMES, _OUTPUT_NAMES))
    )
    if first == second or re.search("hid", second):
        raise TypeError("name the argument for the number of classes out_channels")
    return first, second


def _arguments(own: type[nn.Module]) -> dict[str, tuple[Any, Any]]:
    """The type and default of each argument, other than the two widths, that can be a setting."""
    found = {}
    for name, argument in inspect.signature(own).parameters.items():
        if name in _width_names(own):
            continue
        default = ... if argument.default is argument.empty else argument.default
        is_named = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_named and (default is ... or isinstance(default, int | float | str | tuple | None)):
            found[name] = _kind(default), default
    return found


def _kind(default: Any) -> Any:
    """Loose enough for `dropout=0` to take 0.5, and firm enough to read `--set`'s text."""
    kinds = {bool: bool, float: float, str: str, int: int | float, tuple: tuple}
    kind = kinds.get(type(default), int | float | bool | str)
    if default is None or default is ... or type(default) is int:
        return Annotated[kind | None, Field(union_mode="left_to_right")]
    return kind | None


def _config_class(
    arguments: dict[str, tuple[Any, Any]], defaults: Mapping[str, Any]
) -> type[TrainConfig]:
    fields: dict[str, Any] = dict(arguments)
    for name, value in defaults.items():
        if name not in (known := TrainConfig.model_fields):
            raise unknown("training setting in `defaults`", name, known)
        fields[name] = known[name].rebuild_annotation(), value
    fields["batch_size"] = Annotated[Any, AfterValidator(_whole_graph)], defaults.get("batch_size")
    return create_model("Config", __base__=TrainConfig, **fields)


def _whole_graph(batch_size: Any) -> None:
    if batch_size is not None:
        raise ValueError("A method from a file trains on the whole graph")


def _small_graph(width: int = _PROBE_WIDTH) -> tuple[Tensor, Tensor]:
    ring = torch.arange(_PROBE_NODES)
    pairs = torch.stack([ring, ring.roll(1)])
    return torch.rand(_PROBE_NODES, width), torch.cat([pairs, pairs.flip(0)], dim=1)


def _place(function: Any) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and f"{code.co_filename}, line {code.co_firstlineno}"
