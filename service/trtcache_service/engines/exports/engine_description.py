"""The facts about an engine that its exports need, read from the engine info."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from trtcache.errors import InvalidOptionsError
from trtcache.options import BuilderOptions
from trtcache.target import Target


@dataclass(frozen=True)
class IoTensor:
    name: str
    dtype: str  # as TensorRT's inspector writes it, such as "Half"
    dims: list[int]  # -1 where dynamic
    is_shape: bool
    is_linear: bool
    ranges: list[tuple[list[int], list[int]]]  # an input's least and greatest shape in each profile

    @classmethod
    def of(cls, members: dict[str, Any]) -> Self:
        profiles = members["ProfileInfo"]
        # A format is prose, such as "Row major linear FP32 format (kLINEAR)". The DLA's linear layout has padding.
        formats = [profile.get("Format", "linear").lower() for profile in profiles]
        return cls(
            name=members["Name"],
            dtype=members["DataType"],
            dims=members["Dimensions"],
            is_shape=members["IsShapeInferenceIO"],
            is_linear=all("linear" in text and "dla" not in text for text in formats),
            ranges=[(it["MinShape"], it["MaxShape"]) for it in profiles if "MinShape" in it],
        )


@dataclass(frozen=True)
class Plugin:
    """A file that must be loaded before the engine."""

    name: str
    # `open`: opening the library is enough. `load_library`: TensorRT must call its getCreators. `import`: it is Python.
    loading: Literal["open", "load_library", "import"]
    can_be_embedded: bool  # This is also true for a library that is only a dependency of a plugin.

    @classmethod
    def of(cls, members: dict[str, Any]) -> Self:
        style, name = members.get("style"), members["name"]
        if style == "python":
            return cls(name, "import", can_be_embedded=False)
        # A library with no operators is only a dependency of a plugin.
        needs_call = style == "dynamic" and members["operators"] and not members.get("self_registering")
        return cls(name, "load_library" if needs_call else "open", can_be_embedded=style != "static")


@dataclass(frozen=True)
class EngineDescription:
    key: str
    target: Target
    builder: BuilderOptions
    inputs: list[IoTensor]
    outputs: list[IoTensor]
    plugins: list[Plugin]
    embeds_plugins: bool

    @classmethod
    def of(
        cls, key: str, target: Target, builder: BuilderOptions, info: dict[str, Any], *, embeds_plugins: bool = False
    ) -> Self:
        """`embeds_plugins` comes from the request, as the info omits embedded plugins that are unused."""
        inputs, outputs = (
            [IoTensor.of(it) for it in info["I/O Tensors"] if it["IOMode"] == mode] for mode in ("Input", "Output")
        )
        if not outputs and info["trtcache"].get("source") == "import":
            raise InvalidOptionsError(
                f"The info that came with the import {key} has no I/O Tensors, which this export needs. TensorRT 11 "
                "writes them. Pull the plan instead."
            )
        plugins = info["trtcache"]["plugins"]
        separate = [Plugin.of(plugin) for plugin in plugins if not plugin.get("embedded")]
        return cls(key, target, builder, inputs, outputs, separate, embeds_plugins or len(separate) < len(plugins))

    def plugin_names(self, loading: str) -> list[str]:
        return [plugin.name for plugin in self.plugins if plugin.loading == loading]

    @property
    def tensors(self) -> list[IoTensor]:
        return [*self.inputs, *self.outputs]

    @property
    def profile_count(self) -> int:
        return max((len(tensor.ranges) for tensor in self.inputs), default=1)

    def check_has_weights(self, runtime: str) -> None:
        if self.builder.strip_weights:
            raise InvalidOptionsError(
                f"The engine {self.key} holds no weights, and the export has none for {runtime} to refit it with. "
                "Build it without builder.strip_weights."
            )
